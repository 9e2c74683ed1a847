"""Which format for calls a template is taken to have."""

import pytest

from tandem.text.tool_calls.formats import TOOL_FORMATS
from tests.text.chat.templates import TOOLS, TURN, each, load, with_calls
from tests.text.tool_calls.answers import CALL, CALL_END, CALLS, SEP

NAME, JSON = "{{ c.function.name }}", "{{ c.function.arguments | tojson }}"
TEXT = "{{ '' + c.function.arguments }}"
OBJECT = '{"name": "' + NAME + '", "arguments": ' + JSON + "}"
PAIR = "<parameter={{ k }}>{{ v }}</parameter>"
PAIRS = "{% for k, v in c.function.arguments | items %}" + PAIR + "{% endfor %}"
HEADER = "<|start_header_id|>"


@pytest.mark.parametrize(
    ("call", "name"),
    [
        (f"<tool_call>{OBJECT}</tool_call>", "hermes"),
        (f"<response></response><tool_call>{OBJECT}</tool_call>", "ernie45"),
        (HEADER + OBJECT.replace('"arguments"', '"parameters"'), "llama3_json"),
        (f"[unused11][{OBJECT}][unused12]", "pangu"),
        (f"{CALLS}{CALL}function{SEP}{NAME}\n```json\n{TEXT}\n```{CALL_END}", "deepseek_v3"),
        (f"{CALLS}{CALL}{NAME}{SEP}{TEXT}{CALL_END}", "deepseek_v31"),
        (f"<tool_call><function={NAME}>{PAIRS}</function></tool_call>", "qwen3_coder"),
        (f"[TOOL_CALLS] [{OBJECT}]", "mistral"),
        (f"[TOOL_CALLS]{NAME}[CALL_ID]{{{{ c.id }}}}[ARGS]{JSON}", "mistral"),
        (f"functools[{OBJECT}]", "phi4_mini_json"),
        # Each of these has a format's signs, and writes calls that its parser cannot read.
        (f'<tool_call>{NAME}\n"arguments": {JSON}</tool_call>', None),
        (f"<tool_call>[{OBJECT}]</tool_call>", None),
        (HEADER + '{"name": N, "parameters": P}' + f"<function={NAME}>{JSON}", None),
        (f"[TOOL_CALLS]{NAME}: {JSON}", None),
        (f"<|tool_call>{OBJECT}<tool_call|>", None),
        (f"[unused11]{NAME}|{JSON}[unused12]", None),
        (f"{CALLS}{CALL}function{SEP}{NAME}\n{JSON}{CALL_END}", None),
        (f"<own:tool_call><function={NAME}>{PAIRS}</function>", None),
    ],
)
def test_a_format_must_read_the_calls_that_the_template_writes(call, name):
    assert load(TOOLS + with_calls(call)).tool_format is TOOL_FORMATS.get(name)


def test_a_template_that_only_describes_calls_is_taken_at_its_word():
    source = TOOLS + '[unused11][{"name": N, "arguments": A}][unused12]' + each(TURN)
    assert load(source).tool_format is TOOL_FORMATS["pangu"]
