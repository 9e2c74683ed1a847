"""Writes the Lark grammar that makes a model's tool calls fit the tools' schemas."""

from collections.abc import Mapping
from typing import Any

from tandem.core.sampling_params import StructuredOutputs
from tandem.text.structured_output.grammar import literal, structured_output_grammar
from tandem.text.tool_calls.base import CallSchema, ToolFormat
from tandem.text.tool_calls.tools import Function, Tool, ToolOptions

ANY_TEXT = "/(?s:.*)/"
_NO_ARGUMENTS = {"type": "object", "additionalProperties": False}


def constrains_calls(options: ToolOptions) -> bool:
    """Whether tool calls need a grammar: a call is required, or a tool is strict."""
    is_strict = any(tool.function.strict for tool in options.active_tools)
    return is_strict or options.tool_choice not in ("auto", "none")


def tool_call_grammar(
    options: ToolOptions,
    tool_format: ToolFormat,
    tags: dict[str, int],
    constraint: StructuredOutputs | None,
) -> str:
    """`tags` has the ids of the markers that are special tokens, which no literal matches."""
    rules, expressions = tag_expressions(tool_format, tags)
    rules += call_rules(options, tool_format, expressions)
    opening = expressions.get(tool_format.opening, "")
    if options.tool_choice != "auto":
        rules.append(f"start: {opening} calls")
    elif constraint:
        other = tool_format.other_opening and f"| {literal(tool_format.other_opening)} other_calls"
        answer = structured_output_grammar(constraint, "answer")
        rules.append(f"start: {opening} calls | answer {other}\n{answer}")
    elif not opening:
        rules.append("start: calls | TEXT\nTEXT: /\\s*[^{\\s](?s:.*)/")
    else:
        rules += _text_then_calls(tool_format, tags, expressions)
    return "\n".join(rules) + "\n"


def tag_expressions(
    tool_format: ToolFormat, ids: Mapping[str, int]
) -> tuple[list[str], dict[str, str]]:
    """A rule for each marker that has an id, and the Lark expression for every marker."""
    names = {tag: f"tag{index}" for index, tag in enumerate(ids)}
    rules = [f"{name}: <[{ids[tag]}]>" for tag, name in names.items()]
    return rules, {tag: names.get(tag) or literal(tag) for tag in tool_format.markers}


def call_rules(options: ToolOptions, tool_format: ToolFormat, tags: Mapping[str, str]) -> list[str]:
    """They define `calls`, for the tools that the model may choose."""
    choice, functions = options.tool_choice, [tool.function for tool in options.active_tools]
    if isinstance(choice, Tool):
        functions = [function for function in functions if function.name == choice.function.name]
    calls = [
        CallSchema(f.name, _arguments_schema(f, choice == "auto" and not f.strict), bool(f.strict))
        for f in functions
    ]
    several = options.parallel_tool_calls and not isinstance(choice, Tool)
    return tool_format.calls_rules(calls, several, tags)


def _text_then_calls(
    tool_format: ToolFormat, special: Mapping[str, int], tags: Mapping[str, str]
) -> list[str]:
    opening, rules = tags[tool_format.opening], [f"TEXT: {ANY_TEXT}"]
    if tool_format.opening in special:
        wrapper = [f"({tags[tag]} TEXT)?" for tag in tool_format.wrapper or () if tag in special]
        start = f"TEXT {' '.join(wrapper)} ({opening} calls)?"
    else:
        start = "TEXT | lead calls"
        rules.append(f"lead[lazy]: TEXT {opening}")
    if tool_format.other_opening:
        start += " | other_lead other_calls"
        rules.append(f"other_lead[lazy]: TEXT {literal(tool_format.other_opening)}")
    return [f"start: {start}", *rules]


def _arguments_schema(function: Function, is_free: bool) -> dict[str, Any]:
    return {"type": "object"} | ({} if is_free else function.parameters or _NO_ARGUMENTS)
