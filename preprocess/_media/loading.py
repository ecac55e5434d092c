"""Loads a model's `AutoProcessor`, without its video processor if torchvision is missing."""

import inspect
import os
from typing import Any

from promptwire.inputs import InputError, UnsupportedError
from promptwire.preprocess._model import ModelInfo


def load_processor(model: ModelInfo, source: object) -> object:
    """Load a processor, or return `None` if the model has only a tokenizer.

    `source` is a hub name, a folder, `None` for the model's own, or a processor to use as it is.
    """
    from transformers import AutoProcessor, ProcessorMixin

    if source is not None and not isinstance(source, str | os.PathLike):
        return source
    name = model.name if source is None else os.path.expanduser(source)
    if not name:
        raise InputError("this model was not loaded from a name or folder; pass processor=")
    hub: dict[str, Any] = {
        "revision": model.revision if name == model.name else None,
        "trust_remote_code": model.trust_remote_code,
    }
    try:
        processor = AutoProcessor.from_pretrained(name, **hub)
    except Exception as error:
        try:
            return _without_video(name, model, hub)
        except Exception:
            kind = UnsupportedError if isinstance(error, ImportError) else InputError
            reason = " ".join(str(error).split())
            raise kind(f"the processor of {name!r} cannot be loaded: {reason}") from error
    return processor if isinstance(processor, ProcessorMixin) else None


def _without_video(name: str, model: ModelInfo, hub: dict[str, Any]) -> object:
    """The processor with `None` as its video processor, the one part that needs torchvision."""
    import transformers as hf
    from transformers.utils.import_utils import is_torchvision_available

    settings, _ = hf.ProcessorMixin.get_processor_dict(name, **hub)
    named = settings.get("processor_class")
    base: Any = getattr(hf, named) if named else hf.PROCESSOR_MAPPING[type(model.config)]
    if is_torchvision_available() or "video_processor" not in base.get_attributes():
        raise LookupError("the video processor is not the cause")

    loaders: dict[str, Any] = {
        "tokenizer": hf.AutoTokenizer,
        "feature_extractor": hf.AutoFeatureExtractor,
        "audio_processor": hf.AutoFeatureExtractor,
        "image_processor": hf.AutoImageProcessor,
    }
    parts = {
        part: None if part == "video_processor" else loaders[part].from_pretrained(name, **hub)
        for part in base.get_attributes()
    }

    def check_part(self: object, part: str, value: object) -> object:
        return None if value is None else base.check_argument_for_proper_class(self, part, value)

    lenient = type(base.__name__, (base,), {"check_argument_for_proper_class": check_part})
    accepted = inspect.signature(base.__init__).parameters
    return lenient(**{key: value for key, value in settings.items() if key in accepted} | parts)
