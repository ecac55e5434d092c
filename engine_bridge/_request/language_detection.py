"""Detects the language of Whisper's audio with one decoder step, as transformers does."""

from collections.abc import Mapping, Sequence

from promptwire.engine_bridge._request.plan import Plan, Planner
from promptwire.inputs import EngineError, SamplingParams, decoder_side, ids_of
from promptwire.preprocess._prepare import Pipeline

# The same bias on every language keeps their order, and puts them above all other ids.
_BIAS = 100.0


class LanguageDetection:
    """The extra request for a decoder prompt that stops before its language and task tags."""

    def __init__(self, pipeline: Pipeline, planner: Planner, plan: Plan) -> None:
        self._planner, self._plan = planner, plan
        self._start = ids_of(decoder_side(plan.inputs))
        applies = plan.requests and pipeline.may_take_media
        self.tags: Mapping[int, list[int]] = (
            pipeline.media.language_tags(self._start) or {} if applies else {}
        )
        """The tags to add for each language's id. It is empty if there is nothing to detect."""

    def probe(self) -> Plan:
        """The request whose one sampled id is the language."""
        bias = dict.fromkeys(self.tags, _BIAS)
        params = SamplingParams(temperature=0, max_tokens=1, logit_bias=bias)
        return self._starting_from(self._start[-1:], params)

    def completed(self, sampled: Sequence[int]) -> Plan:
        """The caller's request, with the tags of the language that the probe sampled."""
        tags = next((self.tags[token] for token in sampled if token in self.tags), None)
        if tags is None:
            raise EngineError("the engine named no language; give one in the decoder prompt")
        return self._starting_from(self._start + tags, self._plan.params, self._plan.is_streamed)

    def _starting_from(
        self, ids: list[int], params: SamplingParams, streaming: bool = False
    ) -> Plan:
        inputs = self._plan.inputs.copy()
        assert "decoder" in inputs
        inputs["decoder"] = inputs["decoder"].copy()
        inputs["decoder"]["prompt_token_ids"] = ids
        return self._planner.plan(self._plan.prepared, inputs, params, streaming=streaming)
