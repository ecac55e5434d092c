from dataclasses import dataclass
from typing import Any

from vllm.sampling_params import SamplingParams

@dataclass
class StreamingInput:
    prompt: dict[str, Any]
    sampling_params: SamplingParams | None = None
