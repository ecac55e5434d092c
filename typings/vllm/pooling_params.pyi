from collections.abc import Mapping

class PoolingParams:
    def __init__(
        self, *, task: str, use_activation: bool, extra_kwargs: Mapping[str, object] | None
    ) -> None: ...
