from collections.abc import Mapping, Sequence
from typing import Any

class _ProcessingInfo:
    allowed_mm_limits: Mapping[str, int]

class _MultiModalProcessor:
    info: _ProcessingInfo

class BaseRenderer:
    tokenizer: object | None
    mm_processor: _MultiModalProcessor | None
    async def render_cmpl_async(
        self, prompts: Sequence[Mapping[str, Any]], *, skip_mm_cache: bool = ...
    ) -> list[dict[str, Any]]: ...
