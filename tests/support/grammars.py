"""Grammars that are costly to compile or to follow, and strategies that draw such grammars."""

from hypothesis import strategies as st

# It compiles at once, and exceeds llguidance's limit on a step some tokens into the reply.
TOO_COMPLEX_LATER = "[ab]{3}a{1000000000}"
LINKS = {
    "items": lambda ref: {"type": "array", "items": ref},
    "properties": lambda ref: {"type": "object", "properties": {"a": ref}, "required": ["a"]},
    "anyOf": lambda ref: {"anyOf": [ref, {"type": "boolean"}]},
    "allOf": lambda ref: {"allOf": [ref, ref]},
    "$ref": lambda ref: ref,
}


def chain(length, link=LINKS["items"]):
    """A flat schema whose definitions each refer to the next."""
    definitions = {f"d{i}": link({"$ref": f"#/$defs/d{i + 1}"}) for i in range(length)}
    return {"$ref": "#/$defs/d0", "$defs": definitions | {f"d{length}": {"type": "null"}}}


_counts = st.sampled_from([0, 1, 3, 200, 10**5, 10**9, 2**64])
regexes = st.recursive(
    st.sampled_from(["a", ".", "[a-e]", r"\w", r"\p{L}", "é", "/", "(", "\\", r"[^\s\S]"]),
    lambda inner: st.one_of(
        st.builds("{}{}".format, inner, inner),
        st.builds("({}|{})".format, inner, inner),
        st.builds("({}){{{}}}".format, inner, _counts),
        st.builds("({}){{0,{}}}".format, inner, _counts),
    ),
    max_leaves=6,
)
_bounds = st.sampled_from(["minItems", "maxItems", "minLength", "maxLength", "multipleOf"])
_chains = st.builds(chain, st.sampled_from([2, 40, 2000]), st.sampled_from(list(LINKS.values())))
schemas = _chains | st.recursive(
    st.one_of(
        st.dictionaries(_bounds, _counts, max_size=2),
        st.builds(lambda regex: {"type": "string", "pattern": regex}, regexes),
        st.sampled_from([{"$ref": "#"}, {"const": 1}, {"type": "nonsense"}, {"x-guidance": 1}]),
    ),
    lambda inner: st.one_of(
        st.builds(lambda link, schema: link(schema), st.sampled_from(list(LINKS.values())), inner),
        st.builds(
            lambda schema, n: {"type": "array", "items": schema, "minItems": n}, inner, _counts
        ),
    ),
    max_leaves=4,
)
