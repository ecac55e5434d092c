from collections.abc import Set

class _ModelRegistry:
    def get_supported_archs(self) -> Set[str]: ...

ModelRegistry: _ModelRegistry
