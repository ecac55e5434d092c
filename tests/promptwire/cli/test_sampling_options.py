from promptwire import Capabilities, SamplingParams
from promptwire._cli.options import SamplingOptions


def test_a_default_that_the_engine_lacks_is_left_out_with_a_note_but_a_flag_is_kept(capsys):
    defaults = {"seed": 1, "repetition_penalty": 1.1, "repeat_last_n": 64, "max_tokens": 5}
    engine = Capabilities(name="plain", parameters=frozenset())
    params = SamplingOptions(given={"seed": 2}, defaults=defaults).params(engine)
    assert params == SamplingParams(seed=2, max_tokens=5)
    assert capsys.readouterr().err == (
        "note: the plain engine has no repetition_penalty, so it is left out\n"
    )
