"""One shared preprocessor for each family of models that take media, and its reference."""

import atexit
import functools
import shutil
import tempfile

from promptwire import InputPreprocessor, Limits
from promptwire.inputs._checks.prompts import checked_prompt
from promptwire.preprocess import pipeline_of
from promptwire.preprocess._prepare import Pipeline
from support import tiny_media
from support.media import noise_image
from support.models import SMOLVLM, WHISPER

IMAGE_SPELLINGS = {
    "smolvlm": "<image>",
    "llava": tiny_media.LLAVA_IMAGE,
    "llava_next": tiny_media.LLAVA_IMAGE,
    "qwen2_vl": tiny_media.QWEN_IMAGE,
    "gemma3": tiny_media.GEMMA_IMAGE,
}
IMAGES = [noise_image((64, 48), 1), noise_image((30, 200), 2), noise_image((300, 280), 3)]
TINY = ["llava", "llava_next", "qwen2_vl", "gemma3"]
# Options for SmolVLM, which is slow at its default size: still several tiles, but few and small.
SMALL_TILES = {"size": {"longest_edge": 192}, "max_image_size": {"longest_edge": 64}}


@functools.cache
def family(name):
    """The preprocessor of a public model, or of a tiny one from `tiny_media`."""
    model = {"smolvlm": SMOLVLM, "whisper": WHISPER}.get(name)
    if model is None:
        folder = tempfile.mkdtemp(prefix=f"tiny-{name}-")
        atexit.register(shutil.rmtree, folder, ignore_errors=True)
        model = getattr(tiny_media, f"save_tiny_{name}")(folder)
    return InputPreprocessor.from_pretrained(model)


def reference(name):
    """The family's transformers processor, as loaded and never changed."""
    return pipeline_of(family(name)).media.processor


def fresh(name="llava", *, limits=None, **media_options):
    """A preprocessor with an empty cache and other options, which loads nothing again."""
    shared = pipeline_of(family(name))
    defaults = {
        "processor": reference(name),
        "cache_bytes": 2**30,
        "background": (255, 255, 255),
        "fetcher": None,
    }
    pre = object.__new__(InputPreprocessor)
    vars(pre).update(vars(family(name)), _settings={"io_processors": None})
    pre._pipeline = Pipeline(
        shared.model,
        shared.tokenizer,
        limits=limits or Limits(),
        chat_template=None,
        media_options=defaults | media_options,
        io_processors=None,
    )
    return pre


def without_pixels(pre, prompt):
    """What a bridge prepares for an engine that processes media itself."""
    return pipeline_of(pre).prepare(checked_prompt(prompt), with_tensors=False).inputs


def image_prompt(*images, text="Look.", spelling="<image>", **keys):
    return {
        "prompt": spelling * len(images) + text,
        "multi_modal_data": {"image": list(images)},
    } | keys


def processed_by_reference(name, prompt):
    return reference(name)(
        text=[prompt["prompt"]],
        images=prompt["multi_modal_data"]["image"],
        return_tensors="pt",
        **prompt.get("mm_processor_kwargs", {}),
    )


def interleaved(name, images, pieces):
    """A prompt with the family's image placeholder between each two pieces of text."""
    text = pieces[0] + "".join(IMAGE_SPELLINGS[name] + piece for piece in pieces[1:])
    options = SMALL_TILES if name == "smolvlm" else {}
    return {"prompt": text, "multi_modal_data": {"image": images}, "mm_processor_kwargs": options}


def assert_equals_processor(inputs, expected):
    """The ids and every tensor equal those of a processor's output."""
    assert inputs["prompt_token_ids"] == expected["input_ids"][0].tolist()
    tensors = {k: v for k, v in expected.items() if k not in ("input_ids", "attention_mask")}
    assert_same_tensors(inputs["mm_kwargs"], tensors)


def assert_same_tensors(actual, expected):
    assert actual.keys() == expected.keys()
    for name, tensor in expected.items():
        assert actual[name].dtype == tensor.dtype, name
        assert actual[name].equal(tensor), name
