import pytest
import torch

from promptwire import ContextLengthError, InputError


def decoder_ids(pre, prompt, **options):
    pair = {"encoder_prompt": "a", "decoder_prompt": prompt}
    return pre.preprocess(pair, **options)["decoder"]["prompt_token_ids"]


def test_a_single_prompt_goes_to_the_encoder_and_the_decoder_is_inferred(t5):
    ids = t5.tokenizer.encode("Hello")
    expected = {
        "encoder": {"type": "token", "prompt_token_ids": ids},
        "decoder": {"type": "token", "prompt_token_ids": [0]},
    }
    for prompt in (
        "Hello",
        ids,
        {"encoder_prompt": "Hello"},
        {"encoder_prompt": {"prompt_token_ids": ids}, "decoder_prompt": None},
        {"type": "token", "prompt_token_ids": ids},
        expected,
    ):
        assert t5.preprocess(prompt) == expected


def test_barts_decoder_starts_as_it_does_in_generate(bart):
    from transformers import BartConfig, BartForConditionalGeneration

    sizes = {"d_model": 16, "encoder_layers": 1, "decoder_layers": 1}
    model = BartForConditionalGeneration(BartConfig(vocab_size=50, **sizes))
    model.generation_config = bart.model.generation_config

    def generated(**given):
        source = torch.tensor([[0, 5, 2]])
        return model.generate(source, max_length=8, min_length=8, num_beams=1, **given)[0].tolist()

    assert decoder_ids(bart, None) == generated()[:2]
    for ids, count in (([2], 2), ([7, 8], 3), ([0, 7], 3), ([2, 0, 7], 3), ([2, 7], 2)):
        assert decoder_ids(bart, ids) == generated(decoder_input_ids=torch.tensor([ids]))[:count]


def test_decoder_text_gets_the_start_tokens_once_and_no_end_token(t5, bart):
    assert decoder_ids(t5, "Das") == [0, *t5.tokenizer.encode("Das")[:-1]]
    assert decoder_ids(t5, "<pad>Das") == decoder_ids(t5, "Das")
    assert decoder_ids(t5, "") == [0]
    for text in ("The", "<s>The", "</s><s>The"):
        assert decoder_ids(bart, text) == [2, *bart.tokenizer.encode("The")[:-1]]


def test_decoder_ids_get_one_start_token_and_are_checked(t5):
    assert decoder_ids(t5, [5, 1]) == decoder_ids(t5, [0, 5, 1]) == [0, 5, 1]
    with pytest.raises(InputError, match=r"decoder_prompt.prompt_token_ids\[1\] is 32128"):
        decoder_ids(t5, [5, 32128])


def test_the_decoder_has_its_own_limit_and_keeps_its_start(t5):
    ids = list(range(5, 605))
    assert len(decoder_ids(t5, ids[:20], max_length=8)) == 21
    with pytest.raises(ContextLengthError, match="decoder_prompt has 601 tokens"):
        decoder_ids(t5, ids)
    assert decoder_ids(t5, ids, truncate="left") == [0, *ids[-511:]]


@pytest.mark.parametrize("side", ["encoder_prompt", "decoder_prompt"])
def test_a_salt_on_either_side_is_on_both(t5, side):
    pair = {"encoder_prompt": "a", "decoder_prompt": "b", side: {"prompt": "c", "cache_salt": "s"}}
    assert [inputs["cache_salt"] for inputs in t5.preprocess(pair).values()] == ["s", "s"]


ROWS = {"prompt_embeds": torch.ones(1, 512)}


@pytest.mark.parametrize(
    ("prompt", "message"),
    [
        (ROWS, "takes text or ids"),
        ({"type": "embeds", **ROWS}, "takes text or ids"),
        ({"encoder_prompt": ROWS}, "text or ids"),
        ({"encoder_prompt": "a", "decoder_prompt": ROWS}, "text or ids"),
        (
            {
                "encoder_prompt": "a",
                "decoder_prompt": {"prompt": "b", "multi_modal_data": {"image": b"x"}},
            },
            "media goes in encoder_prompt",
        ),
        (
            {
                "encoder_prompt": {"prompt": "a", "cache_salt": "one"},
                "decoder_prompt": {"prompt": "b", "cache_salt": "two"},
            },
            "differ",
        ),
        (
            {
                "encoder_prompt": "a",
                "decoder_prompt": {"prompt_token_ids": [5], "token_type_ids": [0]},
            },
            "no token types",
        ),
    ],
)
def test_a_wrong_pair_is_refused(t5, prompt, message):
    with pytest.raises(InputError, match=message):
        t5.preprocess(prompt)


def test_a_processed_pair_is_refused_by_a_decoder_only_model(pre, t5):
    with pytest.raises(InputError, match="decoder-only"):
        pre.preprocess(t5.preprocess("a"))
