"""Every message, call and result reaches the prompt, whatever a template's habits."""

import json
import re
import time
import timeit

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from transformers.utils.chat_template_utils import render_jinja_template

from tandem.core.errors import RequestError
from tests.helpers.chat_tokenizer import TEMPLATE, WEATHER, tool
from tests.text.chat.templates import (
    ASK,
    CALL,
    TOOLS,
    TURN,
    call,
    calling,
    each,
    load,
    refuse,
    render,
    result,
    says,
    with_calls,
)

ROUND = [ASK, calling(call("f", '{"a":["é"]}')), result("f", "R")]
ALTERNATING = each(refuse("m.role != loop.cycle('user', 'assistant')") + TURN)
KNOWN_ROLES = each(TURN, "m.role in ('system', 'user', 'assistant')")
FIRST_SYSTEM = each("{% if m.role != 'system' or loop.first %}" + TURN + "{% endif %}")
ADDS_TEXT = with_calls("({{ c.function.name + ' ' + c.function.arguments }})")
NEEDS_NULL = with_calls(condition="m.content is none", text="")
FIRST_CALL = with_calls("{% if loop.first %}" + CALL + "{% endif %}")
ONE_CALL = with_calls(refuse("loop.length > 1") + CALL, text="")
ITEMS = with_calls("{% for k, v in c.function.arguments | items %}({{ k }}={{ v }}){% endfor %}")
SHORT_IDS = with_calls(
    refuse("c.id | length != 9") + "{{ c.id }}" + CALL, turn=TURN + "{{ m.tool_call_id }}"
)
NAMED_RESULTS = with_calls(turn="{{ 'from ' + m.name if m.role == 'tool' }}" + TURN)
LAST_SYSTEM = each(TURN, "m.role != 'system' or messages[-1].role == 'user'")
HABITS = [ALTERNATING, KNOWN_ROLES, FIRST_SYSTEM, ADDS_TEXT, NEEDS_NULL, FIRST_CALL, ONE_CALL]
HABITS += [ITEMS, SHORT_IDS, NAMED_RESULTS, LAST_SYSTEM]
LOADED = [load(source) for source in HABITS]


def test_a_chat_that_a_template_can_show_renders_as_in_transformers():
    arguments, tools = {"city": "Oslo", "days": [1, None]}, [tool("f", WEATHER)]
    turn = calling(call("f", arguments), call("g"), content="Wait.")
    chat = [says("system", "S"), ASK, ASK, turn, result("g", "R"), says("system", "T")]
    text = render(TEMPLATE, *chat, tools=tools)
    for sent in turn["tool_calls"]:
        sent["function"]["arguments"] = json.loads(sent["function"]["arguments"])
    options = {"tools": tools, "chat_template": TEMPLATE, "add_generation_prompt": True}
    assert [text] == render_jinja_template([chat], **options)[0]


@pytest.mark.parametrize(
    ("template", "calls", "after"),
    [
        (with_calls(), '(f {"a": ["é"]})', "[tool:R]"),
        (ADDS_TEXT, '(f {"a":["é"]})', "[tool:R]"),
        (with_calls("{{ c.function.arguments }}"), '{"a": ["é"]}', "[tool:R]"),
        (with_calls("{{ c.function }}"), '{"name": "f", "arguments": {"a": ["é"]}}', "[tool:R]"),
        (ITEMS, '(a=["é"])', "[tool:R]"),
        (NEEDS_NULL, '(f {"a": ["é"]})', "[tool:R]"),
        (SHORT_IDS, 'c00000000(f {"a": ["é"]})', "[tool:R]c00000000"),
        (NAMED_RESULTS, '(f {"a": ["é"]})', "from f[tool:R]"),
    ],
)
def test_a_call_takes_the_form_that_the_template_wants(template, calls, after):
    assert render(template, *ROUND) == f"[user:Q][calls:{calls}]{after}"


@pytest.mark.parametrize("template", [NEEDS_NULL, ONE_CALL])
def test_text_that_a_template_drops_beside_calls_gets_a_turn_of_its_own(template):
    text = render(template, ASK, calling(call("f"), content="Wait."), result("f", "R"))
    assert text == "[user:Q][assistant:Wait.][calls:(f {})][tool:R]"


@pytest.mark.parametrize("template", [FIRST_CALL, ONE_CALL])
def test_where_a_turn_shows_one_call_each_comes_before_its_own_result(template):
    text = render(template, ASK, calling(*map(call, "fgh")), result("h", "H"), result("f", "F"))
    assert text == "[user:Q][calls:(h {})][tool:H][calls:(f {})][tool:F][calls:(g {})]"


def test_arguments_that_were_cut_off_reach_a_template_that_needs_an_object():
    assert '(arguments={"a)' in render(ITEMS, ASK, calling(call("f", '{"a')), ASK)


@pytest.mark.parametrize("template", [KNOWN_ROLES, ALTERNATING])
def test_calls_and_results_become_text_for_a_template_that_knows_neither(template):
    assert render(template, *ROUND) == (
        '[user:Q][assistant:<tool_call>\n{"name": "f", "arguments": {"a":["é"]}}\n</tool_call>]'
        "[user:<tool_response>\nR\n</tool_response>]"
    )


@pytest.mark.parametrize(
    ("template", "expected"),
    [
        (KNOWN_ROLES, "[system:S][system:T][user:Q][system:U][assistant:A]"),
        (FIRST_SYSTEM, "[system:S\n\nT][user:Q][user:U][assistant:A]"),
        (ALTERNATING, "[user:S\n\nT\n\nQ\n\nU][assistant:A]"),
        (LAST_SYSTEM, "[user:S\n\nT\n\nQ\n\nU][assistant:A]"),
    ],
)
def test_system_messages_go_where_the_template_shows_them(template, expected):
    system = [says("system", "S"), says("developer", "T")]
    assert render(template, *system, ASK, says("system", "U"), says("assistant", "A")) == expected


@pytest.mark.parametrize(
    ("template", "role"),
    [
        ("{# developer #}{{ '' and 'You help a developer.' }}" + KNOWN_ROLES, "system"),
        ("{# developer #}" + each(TURN), "system"),
        (each(TURN, "m.role in ('developer', 'system', 'user')"), "developer"),
    ],
)
def test_developer_stays_only_where_the_template_knows_it_as_a_role(template, role):
    assert render(template, says("developer", "D"), ASK) == f"[{role}:D][user:Q]"


@given(st.sampled_from(LOADED), st.lists(st.sampled_from("sdua123rx"), min_size=1, max_size=8))
@settings(max_examples=200, deadline=None, derandomize=True)
def test_any_chat_is_shown_whole_and_once(templates, kinds):
    roles = {"s": "system", "d": "developer", "u": "user", "a": "assistant"}
    words, chat = [], []

    def word():
        words.append(f"<{len(words)}>")
        return words[-1]

    for kind in kinds:
        if kind in roles:
            chat.append(says(roles[kind], word()))
        elif kind == "r":
            chat.append(result("g", word()))
        elif kind == "x":
            chat.append(calling(call("f", word()), content=word()))
        else:
            chat.append(calling(*(call(name, {"a": word()}) for name in "fgh"[: int(kind)])))
    text = render(templates, *chat)
    assert [text.count(word) for word in words] == [1] * len(words) and "{'" not in text


@pytest.mark.parametrize(
    ("template", "reason"),
    [
        ("{{ messages[-1].content }}", r"leaves out the text of messages\[0\]; .*--chat-template"),
        (each(TURN, "m.role != 'assistant'"), r"leaves out the call messages\[1\].tool_calls\[0\]"),
    ],
)
def test_what_no_form_makes_a_template_show_is_refused_by_name(template, reason):
    with pytest.raises(RequestError, match=reason):
        render(template, *ROUND)


def test_a_call_without_a_name_and_a_continued_call_are_refused():
    with pytest.raises(RequestError, match=r'messages\[1\].tool_calls\[0\] needs "function"'):
        render(with_calls(), ASK, calling({"type": "custom", "custom": {"name": "f"}}))
    with pytest.raises(RequestError, match="the last message ends in tool_calls"):
        render(with_calls(), *ROUND[:2], continue_final_message=True)


@pytest.mark.parametrize("function", [{}, {"description": None, "parameters": None}])
def test_a_tools_optional_keys_read_as_empty(function):
    template = (
        "{% for t in tools or () %}{{ t.function.name + ':' + t.function.description }}"
        "{% for k, p in t.function.parameters.properties.items() %}"
        "{{ '(' + k + p.description + ')' + '!' * (k in t.function.parameters.required) }}"
        "{% endfor %}{{ t.function.parameters | tojson if t.function.name == 'f' }}"
        "{{ 'set' if t.function.description is defined }};{% endfor %}"
    )
    tools = [{"function": {"name": "f"} | function}, tool("g", {"properties": {"a": {}}})]
    assert render(template + each(TURN), ASK, tools=tools) == "f:null;g:(a);[user:Q]"


def test_a_template_that_ignores_tools_says_what_to_do():
    with pytest.raises(
        RequestError, match=r"ignores tools.*--chat-template.*DeepSeek-V3"
    ) as caught:
        render(ADDS_TEXT, ASK, tools=[tool("f")])
    assert caught.value.field == "tools"


def test_earlier_calls_take_the_tool_use_template_if_only_it_shows_them():
    tool_use = "Tools:{% for t in tools %}{{ t.function.name }}{% endfor %}" + with_calls()
    options = {"tools": [tool("f")], "tool_choice": "none"}
    assert render(load(each(TURN), tool_use), ASK, **options) == "[user:Q]"
    assert render(load(each(TURN), tool_use), *ROUND, **options).startswith("Tools:[user:Q][calls")
    assert render(load(with_calls(), tool_use), *ROUND, **options).startswith("[user:Q][calls")


def test_images_of_a_result_follow_it_if_the_template_shows_only_a_users():
    parts = "{% for p in m.content %}{{ p.text or '<image>' }}{% endfor %}"
    shown = "[{{ m.role }}:{% if m.content is string or CONDITION %}{{ m.content }}{% else %}"
    image = {"type": "image_url", "image_url": "data:"}
    chat = [*ROUND[:2], result("f", ["R", image]), result("f", ["S", "T"])]
    for condition, end in [
        ("false", "[tool:R*][tool:ST]"),
        ("m.role != 'user'", "[tool:R][tool:S\nT][user:*]"),
    ]:
        turn = shown.replace("CONDITION", condition) + parts + "{% endif %}]"
        templates = load(with_calls(turn=turn), placeholders={"<image>": "image"})
        assert render(templates, *chat).endswith(end)


def test_a_text_models_template_that_reads_only_parts_gets_parts():
    template = each("{% for p in m.content %}{{ p.text }}{% endfor %};")
    assert render(template, says("system", "S"), ASK) == "S;Q;"


def test_a_template_reads_only_its_variables():
    source = "effort {# budget #}{% set mode = 1 %}{{ mode }}{{ messages[0].style }}{{ level }}"
    templates = load(source, tool_use=TOOLS + "{{ depth if depth is defined }}")
    names = ["effort", "budget", "mode", "style", "lev", "level", "depth"]
    assert list(filter(templates.reads, names)) == ["level", "depth"]


@pytest.mark.parametrize("template", [ALTERNATING, ONE_CALL], ids=["joined", "split"])
def test_time_is_linear_in_the_chat(template):
    def seconds(count):
        names = [f"f{index}" for index in range(count)]
        chat = [ASK, calling(*map(call, names)), *(result(name, "R" * 200) for name in names)]
        # timeit suspends the garbage collector, which would also scan what other tests left.
        return timeit.timeit(lambda: render(templates, *chat), timer=time.process_time, number=1)

    render(templates := load(template), ASK)
    assert seconds(4000) < 60 * seconds(200)


def test_valid_short_ids_are_kept_and_new_ones_differ_from_them():
    chat = [ASK]
    for call_id in ("call_long_id", "c00000000", "call00001"):
        chat += [calling(call("f") | {"id": call_id}), says("tool", "R", tool_call_id=call_id)]
    ids = re.findall(r"c\w{3}\d{5}", render(SHORT_IDS, *chat))
    assert ids == ["c00000001"] * 2 + ["c00000000"] * 2 + ["call00001"] * 2


NULLABLE = {"type": ["string", "null"]}
ANY_OF = {"anyOf": [{"type": "string"}, {"type": "null"}]}


@pytest.mark.parametrize(
    ("given_schema", "shown"),
    [
        (NULLABLE | {"default": NULLABLE}, ANY_OF | {"default": NULLABLE}),
        ({"type": "null"}, {"anyOf": [{"type": "null"}]}),
        ({"additionalProperties": NULLABLE}, {"additionalProperties": ANY_OF}),
        (NULLABLE | {"anyOf": [{}]}, {"allOf": [{"anyOf": [{}]}, ANY_OF]}),
        *((same, same) for same in (ANY_OF, {"$ref": "#/$defs/A"}, {"title": "A"})),
    ],
)
def test_type_lists_become_any_of_only_for_a_template_that_fails_on_them(given_schema, shown):
    listing = "{% for t in tools or [] %}{% set p = t.function.parameters.properties.a %}@"
    listing += "{{ t.function.name }} {{ p | tojson }}{% endfor %}" + each(TURN)
    picky = refuse("'null' in (p.type or p.additionalProperties.type or '')")
    tools = [tool("f", {"type": "object", "properties": {"a": given_schema}})]
    for check, expected in ((picky, shown), ("", given_schema)):
        text = render(listing.replace("@", check), ASK, tools=tools)
        assert text == f"f {json.dumps(expected)}[user:Q]"
