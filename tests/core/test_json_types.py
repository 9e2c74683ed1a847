"""Large JSON is parsed and written in Python, with the same results as small JSON."""

import json

import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from tandem.core.errors import short_repr
from tandem.core.json_types import MAX_JSON_VALUES, count_values, parse_json, write_json

DOCUMENTS = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text(),
    lambda inner: st.lists(inner) | st.dictionaries(st.text(), inner),
    max_leaves=12,
)
FRAGMENTS = [*'[]{},:"\\ \n-.e01é', '"a"', "null", "NaN", "Infinity", "\\ud83e", "\\uDD9C", "ud83e"]
MANY_COMMAS = f'"{"," * 60_000}"'


def parsed_beside(text, other):
    try:
        return parse_json(f"[{other},{text}]".encode())[1:]
    except ValueError:
        return "refused"


@given(DOCUMENTS.map(json.dumps) | st.lists(st.sampled_from(FRAGMENTS)).map("".join))
@example('"\\ud83e\\uDD9C"')
@example('"\\ud83e"')
@example('{"\\udd9c": 1}')
@example('"\\\\ud83e"')
@example('"\\\\ud83e\\udd9c"')
@example('{"a": 1, "a": 2}')
@example("9" * 5000)
@example("[" * 199 + "1" + "]" * 199)
@example("[" * 200 + "1" + "]" * 200)
def test_a_text_means_the_same_in_a_large_document(text):
    assert parsed_beside(text, MANY_COMMAS) == parsed_beside(text, "0")


@pytest.mark.parametrize("other", ["0", MANY_COMMAS], ids=["small", "large"])
def test_too_deep_a_document_is_refused_with_the_limit(other):
    with pytest.raises(ValueError, match="nested more than 200 deep"):
        parse_json(f"[{other},{'[' * 5000}".encode())


@given(DOCUMENTS, st.sampled_from([{}, {"indent": 2}, {"ensure_ascii": False, "sort_keys": True}]))
def test_it_is_written_as_the_standard_library_writes_it(document, options):
    assert write_json(document, **options) == json.dumps(document, **options)


def test_values_are_counted_at_every_depth_until_the_limit():
    assert count_values({"a": [1, "b", {"c": None}], "d": 0.5, "e": 2**99}) == 6 + 10 + 100
    assert count_values([[0] * MAX_JSON_VALUES] * 10**6) == MAX_JSON_VALUES + 1


@given(DOCUMENTS.filter(lambda document: "\\'" not in repr(document)))
def test_a_short_repr_is_the_start_of_the_whole_one(document):
    whole = repr(document)
    assert short_repr(document) == (whole if len(whole) <= 60 else whole[:60] + "...")
