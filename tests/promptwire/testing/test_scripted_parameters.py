import dataclasses

from promptwire import SamplingParams
from promptwire.testing import ScriptedEngine


def test_a_scripted_engine_declares_every_sampling_parameter():
    names = {field.name for field in dataclasses.fields(SamplingParams)}
    assert {"temperature", "lora_adapter"} <= names == ScriptedEngine("Hi").capabilities.parameters
