"""Builds, edits and rechecks multimodal inputs, in which each placeholder is expanded."""

from promptwire.preprocess._media.expand.editing import join, make_tensors, slice_inputs, truncate
from promptwire.preprocess._media.expand.expander import Expander
from promptwire.preprocess._media.expand.items import Entry, byte_size
from promptwire.preprocess._media.expand.recheck import recheck_inputs
from promptwire.preprocess._media.expand.speech import encode_audio

__all__ = [
    "Entry",
    "Expander",
    "byte_size",
    "encode_audio",
    "join",
    "make_tensors",
    "recheck_inputs",
    "slice_inputs",
    "truncate",
]
