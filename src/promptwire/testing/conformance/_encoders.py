"""The suites for text models that have an encoder."""

import pytest
import torch

from promptwire.engine_bridge import Bridge
from promptwire.inputs import UnsupportedError
from promptwire.testing.conformance._reference import Reference
from promptwire.testing.conformance._suite import Suite, greedy, refused_unless_declared

_SOURCES = ("translate English to German: The house is wonderful.", "Is ice cold?")
_QUERY = "How many people live in Berlin?"
_DOCUMENTS = (
    "Berlin has about 3.7 million inhabitants.",
    "The museum is closed on Mondays, and on the first Tuesday of each month as well.",
    "No.",
)


class EncoderDecoderConformance(Suite):
    """The suite for a text encoder-decoder model, such as T5."""

    _auto_class = "AutoModelForSeq2SeqLM"

    def test_concurrent_prompts_get_the_replies_of_the_model(
        self, bridge: Bridge, reference: Reference
    ) -> None:
        with refused_unless_declared(bridge, "encoder_decoder"):
            results = bridge.complete_batch(_SOURCES, greedy(bridge, 8))
            for source, result in zip(_SOURCES, results, strict=True):
                start = result.decoder_prompt_token_ids or []
                assert start[0] == reference.model.config.decoder_start_token_id
                ids = torch.tensor([reference.encode(source)])
                logits = reference.decoder_logits(start, result.token_ids, input_ids=ids)
                self.assert_greedy(result, logits)

    def test_the_reply_continues_an_explicit_decoder_prompt(
        self, bridge: Bridge, reference: Reference
    ) -> None:
        start = [reference.model.config.decoder_start_token_id]
        start += reference.encode("Das Auto", first=False)
        with refused_unless_declared(bridge, "encoder_decoder"):
            result = bridge.complete(
                {"encoder_prompt": _SOURCES[0], "decoder_prompt": start}, greedy(bridge)
            )
            ids = torch.tensor([reference.encode(_SOURCES[0])])
            logits = reference.decoder_logits(start, result.token_ids, input_ids=ids)
            self.assert_greedy(result, logits)

    def test_a_session_is_refused(self, bridge: Bridge) -> None:
        with pytest.raises(UnsupportedError):
            bridge.session().complete(_SOURCES[0], greedy(bridge))


class ScoreConformance(Suite):
    """The suite for a cross encoder with one label."""

    tolerance = 1e-4
    _auto_class = "AutoModelForSequenceClassification"

    def test_scores_are_the_raw_logits_of_the_pairs(
        self, bridge: Bridge, reference: Reference
    ) -> None:
        pairs = [reference.tokenizer(_QUERY, text, return_tensors="pt") for text in _DOCUMENTS]
        with refused_unless_declared(bridge, "score"):
            scores = bridge.score(_QUERY, _DOCUMENTS)
            self.assert_close(scores, [reference.model(**pair).logits.item() for pair in pairs])

    def test_a_model_that_scores_does_not_generate(self, bridge: Bridge) -> None:
        with pytest.raises(UnsupportedError):
            bridge.complete(_QUERY)
