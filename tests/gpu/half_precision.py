"""How the conformance suite applies to an engine that rounds more than float32 does."""

import pytest
import torch

from promptwire import SamplingParams

# Rounding may decide a near tie either way, so these can hold only in float32.
NEED_EQUAL_IDS = {
    "test_greedy_ids_equal_generate_on_ten_prompts",
    "test_a_stream_of_ids_has_the_reply_and_one_finish_reason",
    "test_a_salt_separates_the_cache",
    "test_a_seed_gives_the_same_reply_alone_and_among_others",
    "test_a_stop_id_and_a_stop_string_end_the_reply",
    "test_three_turns_equal_fresh_requests_on_their_contexts",
    "test_a_session_goes_on_after_a_prefill_a_stop_string_and_a_cancelled_turn",
    "test_a_session_seed_repeats_the_forks_of_a_prefilled_prompt",
    "test_a_cancelled_request_does_not_disturb_its_neighbour_or_the_next",
}


class InBfloat16:
    """bfloat16 has 8 significant bits, so a logit near 4 is rounded by up to 0.016 at each step."""

    dtype = "bfloat16"
    tolerance = 0.15


class TextInBfloat16(InBfloat16):
    @pytest.fixture(autouse=True)
    def _skip_what_needs_equal_ids(self, request):
        if request.node.originalname in NEED_EQUAL_IDS:
            pytest.skip("it compares ids exactly, so it runs in float32 alone")

    def test_prompts_of_ten_lengths_get_the_best_ids_in_one_batch(self, bridge, reference):
        prompts = [list(range(300, 301 + 7 * i)) for i in range(10)]
        results = bridge.complete_batch(prompts, SamplingParams(temperature=0, max_tokens=10))
        for prompt, result in zip(prompts, results, strict=True):
            self.assert_continues(result, prompt, reference)

    def test_embed_gives_the_input_embeddings(self, bridge, reference):
        assert torch.equal(bridge.embed([300, 5, 700]).float(), reference.embed([300, 5, 700]))
