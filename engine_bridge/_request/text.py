"""A reply's text: its ids decoded, up to the first stop string."""

from collections.abc import Mapping, Sequence

from promptwire.engine_bridge._request.stop_strings import StopStrings
from promptwire.inputs import SamplingParams
from promptwire.preprocess._tokenize import Detokenizer, TextTokenizer

# Neither decoded text nor a stop string can hold a surrogate.
_STAND_INS = range(0xD800, 0xE000)


class SpecialStops:
    """The stop strings that spell a special token, which is left out of a reply's text.

    Such a token enters the text as a stand-in character, and its stop strings get a second
    spelling with that character.
    """

    def __init__(self, special_texts: Mapping[int, str], params: SamplingParams) -> None:
        self.stand_ins: dict[int, str] = {}
        self.spellings = {stop: stop for stop in params.stop}
        """Each string to look for, and the caller's stop string that it means."""
        if not params.stop or not params.skip_special_tokens:
            return
        joined = "\ud800".join(params.stop)
        spelled = [item for item in special_texts.items() if item[1] in joined]
        spelled.sort(key=lambda item: -len(item[1]))
        marked = list(params.stop)
        for (token, text), code in zip(spelled, _STAND_INS, strict=False):
            self.stand_ins[token] = chr(code)
            marked = [stop.replace(text, chr(code)) for stop in marked]
        self.spellings.update(zip(marked, params.stop, strict=True))


class ReplyText:
    """The text that each id of one reply adds."""

    def __init__(
        self,
        tokenizer: TextTokenizer,
        prompt: Sequence[int],
        params: SamplingParams,
        special: SpecialStops,
    ) -> None:
        self.stops = StopStrings(
            list(special.spellings), keep_stop=params.include_stop_str_in_output
        )
        self.detokenizer = Detokenizer(
            tokenizer, prompt, skip_special_tokens=params.skip_special_tokens
        )
        self._special = special
        self._keep_stop = params.include_stop_str_in_output

    def add(self, token: int, may_stop: bool) -> tuple[str, str | None]:
        """The text that can be shown after this id, and the stop string that it completed."""
        text = self.detokenizer.add(token)
        if token not in self._special.stand_ins and self.stops.ignores(text):
            return text, None
        return self._cut(text, token, may_stop, at_end=False)

    def end(self, token: int | None, may_stop: bool) -> tuple[str, str | None]:
        """Like `add`, for the last id or for none, and with all the text that was held back."""
        text = "" if token is None else self.detokenizer.add(token)
        return self._cut(text + self.detokenizer.flush(), token, may_stop, at_end=True)

    def _cut(
        self, text: str, token: int | None, may_stop: bool, *, at_end: bool
    ) -> tuple[str, str | None]:
        special = self._special
        if token in special.stand_ins:
            text += special.stand_ins[token]
        text, found = self.stops.add(text, may_stop=may_stop)
        if at_end:
            text += self.stops.flush()
        stop = None if found is None else special.spellings[found]
        if special.stand_ins:
            if found and stop and self._keep_stop and text.endswith(found):
                text = text.removesuffix(found) + stop
            text = text.encode(errors="ignore").decode()
        return text, stop
