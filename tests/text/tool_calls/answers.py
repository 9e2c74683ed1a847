"""Writes calls as each family's models do, and feeds answers to a parser in pieces."""

import json

from hypothesis import strategies as st

from tandem.text.chat.messages import Tool
from tandem.text.tool_calls.formats import TOOL_FORMATS
from tests.helpers.chat_tokenizer import tool

NAMES = ("f", "get_weather")
TOOLS = [tool(name) for name in NAMES]
SIZES = st.lists(st.integers(1, 12), min_size=1, max_size=6)
CALLS, CALLS_END, CALL, CALL_END, SEP = (
    f"<\uff5ctool\u2581{words}\uff5c>".replace(" ", "\u2581")
    for words in ("calls begin", "calls end", "call begin", "call end", "sep")
)


def joined(pieces, max_size=8):
    return st.lists(st.sampled_from(pieces), max_size=max_size).map("".join)


def dumps(value):
    return json.dumps(value, ensure_ascii=False)


def qwen_call(name, **texts):
    values = "".join(f"<parameter={key}>\n{text}\n</parameter>\n" for key, text in texts.items())
    return f"<tool_call>\n<function={name}>\n{values}</function>\n</tool_call>"


def gemma_value(value):
    if isinstance(value, dict):
        return "{" + ",".join(f"{key}:{gemma_value(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list):
        return f"[{','.join(map(gemma_value, value))}]"
    return f'<|"|>{value}<|"|>' if isinstance(value, str) else dumps(value)


def each_value(form, arguments):
    texts = {k: v if isinstance(v, str) else dumps(v) for k, v in arguments.items()}
    return "".join(form.format(key, text) for key, text in texts.items())


def write_calls(format_name, *calls):
    """Each call is a name and a dict of arguments."""
    key = "parameters" if format_name == "llama3_json" else "arguments"
    objects = [dumps({"name": name, key: arguments}) for name, arguments in calls]
    match format_name:
        case "hermes" | "ernie45":
            return "\n".join(f"<tool_call>\n{text}\n</tool_call>" for text in objects)
        case "llama3_json":
            return "; ".join(objects)
        case "pangu":
            return f"[unused11][{', '.join(objects)}][unused12]"
        case "deepseek_v3":
            each = (f"{CALL}function{SEP}{n}\n```json\n{dumps(a)}\n```{CALL_END}" for n, a in calls)
            return CALLS + "\n".join(each) + CALLS_END
        case "deepseek_v31":
            return (
                CALLS + "".join(f"{CALL}{n}{SEP}{dumps(a)}{CALL_END}" for n, a in calls) + CALLS_END
            )
        case "qwen3_coder":
            return "\n".join(
                qwen_call(name, **{k: v if isinstance(v, str) else dumps(v) for k, v in a.items()})
                for name, a in calls
            )
        case "mistral":
            return "".join(f"[TOOL_CALLS]{n}[ARGS]{dumps(a)}" for n, a in calls)
        case "phi4_mini_json":
            return f"<|tool_call|>[{', '.join(objects)}]<|/tool_call|>"
        case "glm45":
            pair = "<arg_key>{}</arg_key>\n<arg_value>{}</arg_value>\n"
            return "\n".join(f"<tool_call>{n}\n{each_value(pair, a)}</tool_call>" for n, a in calls)
        case "kimi_k2":
            each = (
                f"<|tool_call_begin|>functions.{n}:{i}<|tool_call_argument_begin|>{dumps(a)}"
                "<|tool_call_end|>"
                for i, (n, a) in enumerate(calls)
            )
            return f"<|tool_calls_section_begin|>{''.join(each)}<|tool_calls_section_end|>"
        case "minimax_m2":
            pair = '<parameter name="{}">{}</parameter>\n'
            each = (f'<invoke name="{n}">\n{each_value(pair, a)}</invoke>\n' for n, a in calls)
            return f"<minimax:tool_call>\n{''.join(each)}</minimax:tool_call>"
        case "gemma4":
            return "".join(f"<|tool_call>call:{n}{gemma_value(a)}<tool_call|>" for n, a in calls)
        case "openai":
            header = "<|start|>assistant<|channel|>commentary to=functions.{} <|constrain|>json"
            return "".join(f"{header.format(n)}<|message|>{dumps(a)}<|call|>" for n, a in calls)


def make_parser(format_name, tools=TOOLS, parallel=True):
    return TOOL_FORMATS[format_name].parser([Tool(**given) for given in tools], parallel)


def stream(format_name, text, sizes, tools=TOOLS, parallel=True):
    """The content, each call's name and arguments, and the count of complete calls."""
    parser, results, at = make_parser(format_name, tools, parallel), [], 0
    while at < len(text):
        size = sizes[len(results) % len(sizes)]
        results.append(parser.feed(text[at : at + size], final=at + size > len(text)))
        at += size
    if at == len(text):
        results.append(parser.feed("", final=True))
    calls = []
    for _, deltas in results:
        assert len({delta.index for delta in deltas}) == len(deltas)
        for delta in deltas:
            if delta.name is not None:
                calls.append((delta.name, []))
            assert delta.index == len(calls) - 1
            calls[-1][1].append(delta.arguments)
    content = "".join(piece for piece, _ in results)
    return content, [(name, "".join(pieces)) for name, pieces in calls], parser.complete_calls


def parse(format_name, text, **options):
    whole = stream(format_name, text, [len(text) + 1], **options)
    assert stream(format_name, text, [1], **options) == whole
    return whole
