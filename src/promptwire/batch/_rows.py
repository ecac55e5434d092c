"""What one line of input asks for."""

from dataclasses import dataclass
from typing import Any, cast

from promptwire.batch._source import MAX_LINE_CHARS, Line
from promptwire.inputs import InputError, Limits, ProcessorInputs, Prompt, SamplingParams
from promptwire.inputs._checks import PROMPT_KEYS
from promptwire.inputs._json import decode, is_envelope, open_envelope, params_from_fields, parse
from promptwire.inputs._values import check_keys

_ROW_KEYS = ("id", "sampling_params")


@dataclass(frozen=True)
class Row:
    """A line that is valid JSON. Its `id` is known even if the rest is wrong."""

    label: dict[str, Any]
    """`{"id": ...}` as it was written, or empty."""
    tree: Any
    params_tree: Any

    def request(
        self, defaults: SamplingParams, limits: Limits
    ) -> tuple[Prompt | ProcessorInputs, SamplingParams]:
        """The prompt, which the bridge has yet to check, and the parameters to run it with."""
        return self._prompt(limits), self._params(defaults, limits)

    def _prompt(self, limits: Limits) -> Prompt | ProcessorInputs:
        if is_envelope(self.tree):
            value = open_envelope(self.tree, None, limits)
            if isinstance(value, SamplingParams):
                raise InputError("the line has sampling parameters, but no prompt")
            return value
        if isinstance(self.tree, dict) and not PROMPT_KEYS.isdisjoint(self.tree):
            _check_row_keys(self.tree)
        return cast(Prompt, decode(self.tree, "", limits))

    def _params(self, defaults: SamplingParams, limits: Limits) -> SamplingParams:
        if self.params_tree is None:
            return defaults
        if is_envelope(self.params_tree):
            return cast(SamplingParams, open_envelope(self.params_tree, "sampling_params", limits))
        fields = decode(self.params_tree, "sampling_params", limits)
        if isinstance(fields, SamplingParams):
            return fields
        if isinstance(fields, dict):
            # A table's writer gives each row the other rows' fields too, as null.
            fields = {name: value for name, value in fields.items() if value is not None}
        return params_from_fields(fields, "sampling_params", defaults)


def read_row(line: Line, limits: Limits) -> Row:
    if line.text is None:
        raise InputError(f"the line has more than {MAX_LINE_CHARS:,} characters")
    if not line.text.isascii():
        try:
            line.text.encode()
        except UnicodeEncodeError as error:
            raise InputError(
                f"the line is not valid UTF-8 at column {error.start + 1}; save the file as UTF-8"
            ) from None
    tree = parse(line.text, "the line", limits, first_line=line.number)
    if not isinstance(tree, dict):
        return Row({}, tree, None)
    label = {"id": tree.pop("id")} if "id" in tree else {}
    params_tree = tree.pop("sampling_params", None)
    return Row(label, tree, params_tree)


def _check_row_keys(tree: dict[str, Any]) -> None:
    """Word the mistakes that only a batch line can have."""
    if "type" in tree:
        return
    for key in tree:
        if key in SamplingParams.__dataclass_fields__:
            raise InputError(f'{key} goes inside "sampling_params": {{"{key}": ...}}')
    check_keys(tree, (*PROMPT_KEYS, *_ROW_KEYS))
