"""The types: prompts, processed inputs, sampling parameters and errors, with their checks."""

from promptwire.inputs._errors import *
from promptwire.inputs._limits import Limits
from promptwire.inputs._processed import *
from promptwire.inputs._prompts import *
from promptwire.inputs._sampling import SamplingParams, StructuredOutputs
