"""The parser of calls that are JSON objects, on whole, odd and truncated answers split anywhere."""

import json
import time

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tandem.text.tool_calls.formats import TOOL_FORMATS, detect_tool_format
from tandem.text.tool_calls.parser import CallDelta
from tests.text.tool_calls.answers import NAMES, SIZES, TOOLS, joined, make_parser, parse, stream

JSON_FORMATS = ["hermes", "llama3_json", "ernie45", "pangu"]
FORMATS = st.sampled_from(JSON_FORMATS)
MARKUP = [*TOOL_FORMATS["ernie45"].markers, *'{}[]"\\<:,; \n', "<tool_", "</", "é", "🦜"]
CALL = '{"name": "f", "arguments": {"a": 1}}'
PARSED_CALL = ("f", '{"a": 1}')


def tagged(body, format_name="hermes"):
    tags = TOOL_FORMATS[format_name]
    return f"{tags.opening}\n{body}\n{tags.closing}"


@st.composite
def answers(draw):
    """A format, a well-formed answer in it, and the answer's content and calls."""
    format_name, bodies, calls = draw(FORMATS), [], []
    strings = joined(MARKUP, 4)
    values = strings | st.none() | st.lists(strings | st.integers(), max_size=2)
    for name in draw(st.lists(st.sampled_from(NAMES), min_size=1, max_size=3)):
        arguments = json.dumps(
            draw(st.dictionaries(strings, values, max_size=2)),
            indent=draw(st.sampled_from([None, 1])),
            ensure_ascii=draw(st.booleans()),
        )
        written = json.dumps(arguments, ensure_ascii=False) if draw(st.booleans()) else arguments
        key = draw(st.sampled_from(["arguments", "parameters"]))
        members = [f'"name": "{name}"', f'"{key}":{written}', '"type" : "function"']
        bodies.append("{" + ", ".join(draw(st.permutations(members))) + "}")
        calls.append((name, arguments))
    space = draw(joined(" \n", 2))
    if format_name == "llama3_json":
        return format_name, space + (draw(joined(";,", 1)) + space).join(bodies) + space, "", calls
    prose = content = draw(joined(["Hi", " a < b", "\n\n{}", '"']))
    if format_name == "ernie45" and draw(st.booleans()):
        prose = f"{space}<response>\n{content}\n</response>"
    return (
        format_name,
        space.join([prose, *(tagged(b, format_name) for b in bodies), ""]),
        content,
        calls,
    )


@given(answers(), SIZES)
@settings(deadline=None)
def test_well_formed_answers_parse_however_they_are_cut(answer, sizes):
    format_name, text, content, calls = answer
    assert stream(format_name, text, sizes) == (content, calls, len(calls))
    assert stream(format_name, text, sizes, parallel=False) == (content, calls[:1], 1)


STARTS = ["", "{", '{"name":"f"', '{"name":"f","arguments":', '{"parameters":"{']
FRAGMENTS = joined([*MARKUP, *STARTS, CALL, '"name":', '"f"', "null", "\\u", "d83e", "00"], 16)


@given(FORMATS, st.sampled_from(STARTS), FRAGMENTS, SIZES, st.sampled_from([TOOLS, TOOLS, ()]))
@settings(max_examples=400, deadline=None)
def test_any_text_parses_the_same_however_it_is_cut(format_name, start, fragments, sizes, tools):
    text = (start and TOOL_FORMATS[format_name].opening + start) + fragments
    assert stream(format_name, text, sizes, tools) == parse(format_name, text, tools=tools)


@given(FORMATS, joined([*' \n"\\}x', "{x", "< ", "<b>", "<tools>", '{"a": 1}']))
def test_an_answer_without_markers_is_unchanged(format_name, text):
    assert parse(format_name, text) == (text, [], 0)


@pytest.mark.parametrize("format_name", JSON_FORMATS)
@pytest.mark.parametrize(
    ("body", "arguments"),
    [
        ('{"name": "f"}', "{}"),
        ('{"type": "function", "name": "\\u0066"}', "{}"),
        ('{"name": "f", "arguments": null}', "{}"),
        ('{"name": "f", "arguments": ""}', "{}"),
        ('{"name": "f", "arguments": "Paris"}', '"Paris"'),
        ('{"name": "f", "arguments": "\\n{\\"a\\": 1}"}', '{"a": 1}'),
        (r'{"name": "f", "arguments": "{\"\u00e9\": \"\ud83e\"}"}', r'{"é": "\ud83e"}'),
        ('{"id": {"name": "g"}, "n": -1.5, "name": "f", "arguments": {}}', "{}"),
        ('{"name": "f", "arguments": {}, "name": "g", "parameters": [1]}', "{}"),
        (CALL + "}", PARSED_CALL[1]),
        (CALL[:-1], PARSED_CALL[1]),
    ],
)
def test_odd_calls_are_understood(format_name, body, arguments):
    text = tagged(body, format_name) if TOOL_FORMATS[format_name].opening else body
    assert parse(format_name, text) == ("", [("f", arguments)], 1)


@pytest.mark.parametrize(
    ("format_name", "text", "expected"),
    [
        ("hermes", tagged('{"name": "other"}'), ("", [("other", "{}")], 1)),
        ("hermes", tagged('{"name": "f"'), ("", [("f", "{}")], 1)),
        ("hermes", f"<tool_call>{CALL}\n<tool_call>{CALL}", ("", [PARSED_CALL, PARSED_CALL], 2)),
        (
            "hermes",
            tagged(f"{CALL}\n{CALL}") + "\nDone.\n",
            ("Done.\n", [PARSED_CALL, PARSED_CALL], 2),
        ),
        ("hermes", tagged(CALL[:-2]) + tagged(CALL), ("", [("f", '{"a": 1\n'), PARSED_CALL], 1)),
        ("hermes", f"A <tool_call> tag: {tagged(CALL)}", ("A <tool_call> tag:", [PARSED_CALL], 1)),
        ("llama3_json", f'{CALL}; {{"name": "Bo"}}', ('{"name": "Bo"}', [PARSED_CALL], 1)),
        ("llama3_json", f"{CALL}\nDone.", ("Done.", [PARSED_CALL], 1)),
        ("ernie45", "\n<response>\n\n a \n\n</response>\n", ("\n a \n", [], 0)),
        ("ernie45", "<response>\nHi\n</", ("Hi", [], 0)),
        (
            "ernie45",
            "<response>\n<response>1</response>\n</response>",
            ("<response>1</response>", [], 0),
        ),
    ],
)
def test_content_and_calls_are_told_apart(format_name, text, expected):
    assert parse(format_name, text) == expected


@pytest.mark.parametrize(
    ("format_name", "text"),
    [
        ("hermes", "a <"),
        ("hermes", "for all i<t"),
        ("hermes", "<response>\nHi\n</response> </tool_call>"),
        ("hermes", "See " + tagged("the manual")),
        ("hermes", tagged("{braces}")),
        ("hermes", tagged('{"a": 1}')),
        ("hermes", tagged('{"name": 3}')),
        ("ernie45", "Send <response>1</response>"),
        ("llama3_json", "{"),
        ("llama3_json", "{}"),
        ("llama3_json", ' {"name": "Bo", "parameters": {}}\n'),
        ("llama3_json", '{"name": "f", "age": 3}'),
        ("llama3_json", '{"type": "dog", "name": "f"}'),
        ("llama3_json", '{"name": "B'),
        ("llama3_json", '{"name": "f", "ag'),
        ("llama3_json", f"Try {CALL}"),
        ("llama3_json", f"[{CALL}]"),
    ],
)
def test_what_is_not_a_call_stays_content(format_name, text):
    assert parse(format_name, text) == (text, [], 0)


def test_without_tools_only_the_wrapper_is_removed():
    assert parse("llama3_json", CALL, tools=()) == (CALL, [], 0)
    text = f"<response>\n{tagged(CALL)}\n</response>\n"
    assert parse("ernie45", text, tools=()) == (tagged(CALL), [], 0)


@pytest.mark.parametrize(
    ("format_name", "before", "content", "shortest"),
    [
        ("hermes", "Hi\n", "Hi", 3),
        ("ernie45", "<response>\nHi\n</response>\n", "Hi", 0),
        ("llama3_json", "", "", 2),
    ],
)
def test_a_call_cut_off_anywhere_leaks_no_markup(format_name, before, content, shortest):
    arguments = '{"city": "</tool_call>\\"}"}'
    body = f'{{"name": "get_weather", "parameters": {arguments}}}'
    text = tagged(body, format_name) if TOOL_FORMATS[format_name].opening else body
    named, start = text.index('", "') + 1, text.index(arguments)
    for end in range(shortest, len(text) + 1):
        calls = [("get_weather", text[start:end][: len(arguments)])] if end >= named else []
        complete = end >= start + len(arguments)
        assert parse(format_name, before + text[:end]) == (content, calls, complete), text[:end]


def test_content_and_arguments_stream_promptly():
    parser = make_parser("hermes")
    assert parser.feed("Let me <") == ("Let me", [])
    assert parser.feed("b>se") == (" <b>se", [])
    assert parser.feed('e\n<tool_call>{"name": "f"') == ("e", [CallDelta(0, "f", "")])
    assert parser.feed(', "arguments": ') == ("", [])
    assert parser.feed('{"a": "b') == ("", [CallDelta(0, None, '{"a": "b')])
    assert parser.feed('"}}</tool_call><tool_call>{"name": "f", "arguments": "{\\"') == (
        "",
        [CallDelta(0, None, '"}'), CallDelta(1, "f", '{"')],
    )
    assert parser.complete_calls == 1


@pytest.mark.parametrize("text", [" H", "{x", '{"name": "Bo"', '{"name": [', '{"a": 1}'])
def test_bare_text_is_released_once_it_cannot_be_a_call(text):
    assert make_parser("llama3_json").feed(text) == (text, [])


@pytest.mark.parametrize(
    ("start", "unit"),
    [
        ("", " "),
        ("", "<tool_call>{"),
        ('<tool_call>{"name": "f", "arguments": {"a": "', "x"),
        ('<tool_call>{"arguments": ', "["),
    ],
)
def test_time_is_linear_and_nesting_does_not_recurse(start, unit):
    def seconds(length):
        text = start + unit * (length // len(unit))
        parser, began = make_parser("hermes"), time.process_time()
        for at in range(0, len(text), 3):
            parser.feed(text[at : at + 3])
        parser.feed("", final=True)
        return time.process_time() - began

    assert seconds(400_000) < 60 * seconds(20_000)


@pytest.mark.parametrize(
    ("source", "name"),
    [
        (r'{{ "<tool_call>\n{\"name\": N, \"arguments\": A}\n</tool_call>" }}', "hermes"),
        ('<response>{{ text }}</response><tool_call>{"name": "f", "arguments": {}}', "ernie45"),
        ('<|start_header_id|>Write {"name": the name, "parameters": a dictionary}', "llama3_json"),
        ('<|start_header_id|><tool_call>{"name": "f", "arguments": {}}', "hermes"),
        ('<tool_call><function={{ call["arguments"] }}>', None),
        ('<tool_call>f<arg_key>{{ call["arguments"] }}', "glm45"),
        ("<tool_call>{{ call.name }}()", None),
        ("<|start_header_id|>{{ message.role }}", None),
    ],
)
def test_the_format_is_read_from_the_template(source, name):
    assert detect_tool_format(source) == TOOL_FORMATS.get(name)


def test_markers_are_the_tags_that_a_format_has():
    counts = [len(TOOL_FORMATS[name].markers) for name in ("hermes", "llama3_json", "ernie45")]
    assert counts == [2, 0, 4]
