import pytest

from promptwire import InputError
from promptwire.profiles import FlanT5

YAML = "# Mine\n\ntimeout: 30\nextras: {owner: Zoë}\ngeneration:\n  top_p: 0.5\n"
JSON = '{"timeout": 30,\n\n\t"extras": {"owner": "Zoë"}, "top_p": 5e-1}\n'
TOML = 'timeout = 30\n\n[extras]\nowner = "Zoë"\n[generation]\ntop-p = 0.5\n'
LAUGHS = "a0: &a0 [x, x, x, x]\n" + "".join(
    f"a{n}: &a{n} [{', '.join([f'*a{n - 1}'] * 4)}]\n" for n in range(1, 25)
)


@pytest.fixture
def read(tmp_path):
    def read(content, suffix="yaml"):
        path = tmp_path / f"settings.{suffix}"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return FlanT5.from_file(path)

    return read


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
@pytest.mark.parametrize(("suffix", "text"), [("yaml", YAML), ("JSON", JSON), ("toml", TOML)])
def test_a_file_reads_the_same_however_it_was_saved(read, suffix, text, newline, encoding):
    profile = read(text.replace("\n", newline).encode(encoding), suffix)
    assert (profile.timeout, profile.generation.top_p) == (30, 0.5)
    assert profile.extras == {"owner": "Zoë"}


def test_yamls_old_spellings_are_not_misread(read):
    profile = read(
        "top_k: 010\nepsilon_cutoff: 3e-4\nuse_cache: no\n"
        "extras: {country: NO, at: 1:30, day: 2024-01-02, <<: {merged: 1, at: 0}}"
    )
    generation = profile.generation
    assert (generation.top_k, generation.epsilon_cutoff, generation.use_cache) == (10, 3e-4, False)
    assert profile.extras == {"country": "NO", "at": "1:30", "day": "2024-01-02", "merged": 1}


@pytest.mark.parametrize("text", ["", "# nothing yet\n", "generation:\n"])
def test_an_empty_file_changes_nothing(read, text):
    assert read(text).to_dict() == FlanT5().to_dict()


@pytest.mark.parametrize(
    ("suffix", "content", "message"),
    [
        ("yaml", "top_k: 1\ntop_k: 2", r"'top_k' is given twice \(line 2\)"),
        ("json", '{"top_k": 1, "top_k": 2}', "column 14: the key 'top_k' appears twice"),
        ("yaml", "top_k: 1\ngeneration: {top-k: 2}", "top_k is given twice"),
        ("yaml", "top_k: true", "generation.top_k in .*settings.yaml is bool True"),
        ("yaml", "top_p: 0,9", "top_p in .* is str '0,9'"),
        ("yaml", "suppress_tokens: [1, -2]", r"suppress_tokens\[1\] in .* is int -2"),
        ("yaml", "generation: {temprature: 1}", "did you mean 'temperature'"),
        ("yaml", "generation: 3", "generation in .* must be a dict"),
        ("yaml", "_env_file: other.env", "unknown setting '_env_file'"),
        ("yaml", "- timeout", "must hold names with their values, not a list"),
        ("yaml", "a: 1\n\tb: 2", r"not valid YAML: .* \(line 2\)"),
        ("yaml", "url: !!python/name:os.getcwd", "the tag .* is not supported"),
        ("yaml", "extras: &x {a: *x}", "nested deeper than 32"),
        pytest.param("yaml", LAUGHS, "more than 200,000 values", id="aliases"),
        ("json", '{"extras": ' + "[" * 33 + "]" * 33 + "}", "nested deeper than 32"),
        pytest.param("json", "[" * 100_000, "nested deeper than limits.max_nesting", id="deep"),
        pytest.param("yaml", "#" * 2**21, "larger than 1,048,576 bytes", id="large"),
        ("json", '{"extras": {"a": NaN}}', "not finite"),
        ("json", '{"url": "\\ud800"}', "lone surrogate"),
        ("yaml", "requirements: [\"a; os_name ~= 'b'\"]", "is not a requirement"),
        ("toml", "timeout = ", "not valid TOML"),
        ("yaml", "a: 1\nurl: Zoë".encode("cp1252"), r"not valid UTF-8 \(byte 0xEB at offset 12"),
    ],
)
def test_a_wrong_file_is_refused_with_the_cause(read, suffix, content, message):
    with pytest.raises(InputError, match=message):
        read(content, suffix)
