"""The tests that every engine must pass, for people who write one.

Subclass a suite in a pytest file, and give it a `bridge` fixture on your engine, in float32:

    @pytest.fixture(scope="module")
    def bridge():
        with Bridge("HuggingFaceTB/SmolLM2-135M-Instruct", engine=MyEngine()) as bridge:
            yield bridge

    class TestMyEngine(EngineConformance):
        pass

Everything that the engine declares is compared with transformers, and everything else must be
refused. `EngineConformance` is for a decoder-only text model. Each other suite is for the kind of
model in its name.
"""

from pkgutil import iter_modules

from promptwire.inputs._system import needs_extra

with needs_extra("testing", "The conformance suite"):
    import pytest

pytest.register_assert_rewrite(*(f"{__name__}.{info.name}" for info in iter_modules(__path__)))

from promptwire.testing.conformance._encoders import EncoderDecoderConformance, ScoreConformance  # noqa: E402
from promptwire.testing.conformance._lora import save_lora_adapter  # noqa: E402
from promptwire.testing.conformance._media import SpeechConformance, VisionConformance  # noqa: E402
from promptwire.testing.conformance._text import EngineConformance  # noqa: E402

__all__ = [
    "EncoderDecoderConformance",
    "EngineConformance",
    "ScoreConformance",
    "SpeechConformance",
    "VisionConformance",
    "save_lora_adapter",
]
