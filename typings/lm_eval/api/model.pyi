class CacheHook:
    def add_partial(self, attr: str, req: tuple[object, ...], res: object) -> None: ...

class TemplateLM:
    backend: str
    cache_hook: CacheHook
