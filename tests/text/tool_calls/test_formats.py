"""What the parser of every format must do, and the oddities of each."""

import json
import time
import timeit

import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from tandem.text.tool_calls.formats import TOOL_FORMATS
from tests.helpers.chat_tokenizer import tool
from tests.text.tool_calls.answers import (
    CALL,
    CALL_END,
    CALLS,
    CALLS_END,
    SEP,
    SIZES,
    dumps,
    joined,
    make_parser,
    parse,
    stream,
    write_calls,
)

PROPERTIES = {"text": {"type": "string"}, "list": {"type": "array"}, "n": {"type": "integer"}}
TOOLS = [tool("f", {"properties": PROPERTIES}), tool("get.time")]
TAGGED = [name for name, tool_format in TOOL_FORMATS.items() if tool_format.opening]
MARKERS = sorted({tag for tool_format in TOOL_FORMATS.values() for tag in tool_format.markers})
TEXTS = joined([*MARKERS, *'{}[]"\\<>`, \n7é🦜', "```json", "null", "</function>"], 5)
ARGUMENTS = st.fixed_dictionaries(
    {},
    optional={"text": TEXTS, "list": st.lists(TEXTS | st.none(), max_size=2), "n": st.integers()},
)
# These formats have no escapes, so no string can hold its own end.
STRING_ENDS = {"glm45": "</arg_value>", "gemma4": '<|"|>'}
SEEDED = settings(max_examples=30, deadline=None, derandomize=True)
every_format = pytest.mark.parametrize("format_name", TOOL_FORMATS)


@every_format
@given(st.lists(ARGUMENTS, min_size=1, max_size=3), st.sampled_from(["", "See [1] <b>."]), SIZES)
@SEEDED
def test_calls_come_back_as_written_however_they_are_cut(format_name, all_arguments, prose, sizes):
    calls = [*(("f", arguments) for arguments in all_arguments), ("get.time", {})]
    assume(not any(STRING_ENDS.get(format_name, "\0") in str(a) for a in all_arguments))
    prose *= format_name in TAGGED
    text, expected = (
        f"{prose}\n\n{write_calls(format_name, *calls)}",
        [(n, dumps(a)) for n, a in calls],
    )
    assert stream(format_name, text, sizes, TOOLS) == (prose, expected, len(calls))
    assert stream(format_name, text, sizes, TOOLS, parallel=False) == (prose, expected[:1], 1)


@every_format
@given(st.data(), SIZES)
@settings(SEEDED, max_examples=80)
def test_a_damaged_answer_parses_the_same_however_it_is_cut(format_name, data, sizes):
    whole = write_calls(format_name, ("f", {"text": "a\n", "n": 1}), ("get.time", {}))
    ends = st.integers(0, len(whole))
    spans = data.draw(st.lists(st.tuples(ends, ends), max_size=3))
    text = whole[: data.draw(ends)] + "".join(data.draw(TEXTS) + whole[a:b] for a, b in spans)
    assert stream(format_name, text, sizes, TOOLS) == parse(format_name, text, tools=TOOLS)


@pytest.mark.parametrize("format_name", TAGGED)
def test_an_answer_cut_off_anywhere_leaks_no_markup(format_name):
    arguments = {"text": 'a "b"\n', "n": 12}
    text, completed = write_calls(format_name, *[("f", arguments)] * 2), []
    for end in range(3, len(text) + 1):
        content, calls, complete = parse(format_name, "Hi\n" + text[:end], tools=TOOLS)
        assert content == "Hi", text[:end]
        assert all(name == "f" and dumps(arguments).startswith(sent) for name, sent in calls)
        assert all(json.loads(sent) == arguments for _, sent in calls[:complete])
        completed.append(complete)
    assert completed == sorted(completed) and {*completed} == {0, 1, 2}


@every_format
def test_a_long_string_streams_before_its_call_ends(format_name):
    start = write_calls(format_name, ("f", {"text": "one two three"})).partition(" three")[0]
    _, [delta] = make_parser(format_name, TOOLS).feed(start)
    assert (delta.name, delta.arguments) == ("f", '{"text": "one two')


@pytest.mark.parametrize("format_name", TAGGED)
def test_a_mention_of_the_opening_tag_and_calls_with_no_tools_stay_content(format_name):
    text = f"Write {TOOL_FORMATS[format_name].opening} first, as in [1], x[u] or a <b"
    assert parse(format_name, text) == (text, [], 0)
    text = write_calls(format_name, ("f", {}))
    assert parse(format_name, text, tools=()) == (text, [], 0)


@pytest.mark.parametrize(
    ("format_name", "text", "expected"),
    [
        ("pangu", '[unused11]\n[\n{"name": "f"}\n]\n[unused12]\nDone', ("Done", [("f", "{}")], 1)),
        ("pangu", '[unused11][{"name": "f"[unused12]', ("", [("f", "{}")], 1)),
        (
            "pangu",
            '[unused11][{"name": "f", "arguments": {"a": [1[unused12]',
            ("", [("f", '{"a": [1')], 0),
        ),
        ("pangu", "[unused11][unused12]", ("[unused11][unused12]", [], 0)),
        ("deepseek_v3", f"{CALLS}{CALL}function{SEP}f\n{{}}{CALL_END}", ("", [("f", "{}")], 1)),
        (
            "deepseek_v3",
            f"{CALLS}{CALL}function{SEP}f\n```json\n```{CALL_END}",
            ("", [("f", "{}")], 1),
        ),
        (
            "deepseek_v3",
            f"{CALLS}{CALL}function{SEP}f\n```\n{{\n```{CALL_END}",
            ("", [("f", "{\n")], 0),
        ),
        (
            "deepseek_v31",
            f"{CALLS}\n{CALL} f {SEP}{CALL_END}\n{CALLS_END} Hi",
            ("Hi", [("f", "{}")], 1),
        ),
        ("deepseek_v31", f"{CALLS}{CALL}no call", (f"{CALLS}{CALL}no call", [], 0)),
        (
            "mistral",
            '[TOOL_CALLS] [{"name": "f", "arguments": {}, "id": "a23456789"}, {"name": "g"}] Hi',
            ("Hi", [("f", "{}"), ("g", "{}")], 2),
        ),
        ("mistral", "[TOOL_CALLS]f[CALL_ID]a23456789[ARGS]{}", ("", [("f", "{}")], 1)),
        ("mistral", 'So:[TOOL_CALLS]f{"a": [1]}', ("So:", [("f", '{"a": [1]}')], 1)),
        ("phi4_mini_json", 'So functools[{"name": "f"}]', ("So", [("f", "{}")], 1)),
        ("phi4_mini_json", '<|tool_call|>{"name": "f"}<|/tool_call|>', ("", [("f", "{}")], 1)),
        ("phi4_mini_json", 'So.functools[{"name": "f"}]', ("So.", [("f", "{}")], 1)),
        ("phi4_mini_json", "functools[0] is fun", ("functools[0] is fun", [], 0)),
        ("phi4_mini_json", "Use functools", ("Use functools", [], 0)),
        (
            "glm45",
            "<tool_call>f<arg_key>a</arg_key><arg_value>\n</arg_value> b\n</arg_value></tool_call>",
            ("", [("f", '{"a": "\\n</arg_value> b\\n"}')], 1),
        ),
        ("glm45", "<tool_call>f</tool_call><tool_call>g\n{}", ("", [("f", "{}"), ("g", "{}")], 2)),
        (
            "kimi_k2",
            "<|tool_calls_section_begin|> <|tool_call_begin|> a:b.c:12 "
            "<|tool_call_argument_begin|><|tool_call_end|>",
            ("", [("a:b.c", "{}")], 1),
        ),
        (
            "minimax_m2",
            "<minimax:tool_call><invoke name='f'><parameter name=a> x\n</parameter></invoke>",
            ("", [("f", '{"a": " x\\n"}')], 1),
        ),
        (
            "gemma4",
            '<|tool_call>call:f{ <|"|>a:b<|"|> : [[], {}, -1.5,], "c": "\\n", d:None,e:New York}',
            ("", [("f", '{"a:b": [[], {}, -1.5], "c": "\\n", "d": null, "e": "New York"}')], 1),
        ),
        ("gemma4", "<|tool_call>call:f{a:[1<tool_call|>", ("", [("f", '{"a": [1, ')], 0)),
        (
            "openai",
            "<|start|>assistant to=functions.f<|channel|>commentary json<|message|>{}",
            ("", [("f", "{}")], 1),
        ),
    ],
)
def test_odd_calls_are_understood(format_name, text, expected):
    assert parse(format_name, text) == expected


@pytest.mark.parametrize(
    ("format_name", "start", "unit"),
    [
        ("pangu", '[unused11][{"name": "f", "arguments": ', "["),
        ("pangu", "", "[unused11][ "),
        ("deepseek_v3", f"{CALLS}{CALL}function{SEP}", "f"),
        ("deepseek_v31", CALLS, f"{CALL}f{SEP}"),
        ("qwen3_coder", "<function=f><parameter=text>", "</parameter> \n"),
        ("qwen3_coder", "<function=f><parameter=list>", "["),
        ("qwen3_coder", "", "<function=x>"),
        ("gemma4", "<|tool_call>call:f{a:", "[{a:"),
        ("openai", "<|start|>", " to<|channel|>"),
    ],
)
def test_time_is_linear(format_name, start, unit):
    def seconds(length):
        text = start + unit * (length // len(unit))
        parser = make_parser(format_name, TOOLS)

        def feed():
            for at in range(0, len(text), 3):
                parser.feed(text[at : at + 3])
            parser.feed("</parameter>", final=True)

        # timeit leaves out garbage collections, whose time depends on what earlier tests loaded.
        return timeit.timeit(feed, timer=time.process_time, number=1)

    assert seconds(100_000) < 60 * seconds(5000)
