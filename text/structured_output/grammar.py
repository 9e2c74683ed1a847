"""Writes Lark grammars for structured output and tool calls, and checks that they are safe."""

import json
import signal
import subprocess
import sys
from functools import lru_cache
from pathlib import Path
from typing import Any

from llguidance import LLTokenizer, regex_to_lark

from tandem.core.errors import RequestError
from tandem.core.json_types import write_json
from tandem.core.sampling_params import MAX_GRAMMAR_CHARACTERS, StructuredOutputs
from tandem.text.chat.messages import ChatOptions, Function, Tool
from tandem.text.structured_output.grammar_state import compile_grammar
from tandem.text.tool_calls.formats import ToolFormat

_MAX_TOTAL_CHARACTERS = 32 << 20  # over all the choices of a request
_COMPILE_SECONDS = 5  # of CPU time
_COMPILE_STACK_MIB, _COMPILE_MEMORY_MIB = 1, 1024
# llguidance's errors that leave out its limit.
_LIMIT_ERRORS = {
    "recursion limit exceeded": "a schema's JSON is nested more than 127 deep",
    "schema too large": "a schema takes more than 50,000 steps to compile; use fewer parts",
}

# Free whitespace lets a model go on for ever without saying anything.
_JSON_WHITESPACE = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
_NO_ARGUMENTS = {"type": "object", "additionalProperties": False}
# The values of JSON Schema's `format` that llguidance enforces.
_STRING_FORMATS = (
    "date-time",
    "time",
    "date",
    "duration",
    "email",
    "hostname",
    "ipv4",
    "ipv6",
    "uuid",
    "uri",
)
_SCHEMA_MAP_KEYWORDS = ("properties", "patternProperties", "$defs", "definitions")
_DATA_KEYWORDS = ("const", "enum", "default", "examples")
_ANY_TEXT = "/(?s:.*)/"


def structured_output_grammar(constraint: StructuredOutputs, rule: str = "start") -> str:
    if constraint.choice:
        return f"{rule}: CHOICE\nCHOICE: {' | '.join(map(_literal, constraint.choice))}\n"
    if constraint.regex is not None:
        return f"{rule}: /{regex_to_lark(constraint.regex or '()', 'dw')}/\n"
    schema = {"type": "object"} if constraint.json_object else constraint.json_schema
    return f"{rule}: {_json_rule(schema)}\n"


def constrains_calls(options: ChatOptions) -> bool:
    """Whether tool calls need a grammar: a call is required, or a tool is strict."""
    is_strict = any(tool.function.strict for tool in options.active_tools)
    return is_strict or options.tool_choice not in ("auto", "none")


def tool_call_grammar(
    options: ChatOptions,
    tool_format: ToolFormat,
    tags: dict[str, int],
    constraint: StructuredOutputs | None,
) -> str:
    """`tags` has the ids of the markers that are special tokens, which no literal matches."""
    choice, functions = options.tool_choice, [tool.function for tool in options.active_tools]
    if isinstance(choice, Tool):
        functions = [function for function in functions if function.name == choice.function.name]
    tag_rules = {tag: f"tag{index}" for index, tag in enumerate(tags)}
    opening, closing = (
        tag_rules.get(tag) or _literal(tag) for tag in (tool_format.opening, tool_format.closing)
    )
    bodies = " | ".join(f"call{index}" for index in range(len(functions)))
    if tool_format.opening:
        rules = [f'call: {opening} tail\ntail: "\\n" ({bodies}) "\\n" {closing}']
    else:  # Llama is trained to make one call at a time
        rules = [f"call: {bodies}"]
    rules += [f"{rule}: <[{tags[tag]}]>" for tag, rule in tag_rules.items()]
    allows_several = (
        tool_format.opening and options.parallel_tool_calls and not isinstance(choice, Tool)
    )
    rules.append('more: ("\\n" call)*' if allows_several else 'more: ""')
    for index, function in enumerate(functions):
        head = f'{{"name": {_literal(function.name)}, "{tool_format.arguments_key}": '
        schema = _arguments_schema(function, is_free=choice == "auto" and not function.strict)
        rules.append(f'call{index}: {_literal(head)} args{index} "}}"')
        rules.append(f"args{index}: {_json_rule(schema, lenient=not function.strict)}")

    if choice != "auto":
        rules.append("start: call more")
    elif constraint:
        rules.append(
            f"start: call more | answer\n{structured_output_grammar(constraint, 'answer')}"
        )
    elif not tool_format.opening:
        rules.append("start: call | TEXT\nTEXT: /\\s*[^{\\s](?s:.*)/")
    elif tool_format.opening in tags:
        wrapper = [f"({tag_rules[tag]} TEXT)?" for tag in tool_format.wrapper or () if tag in tags]
        rules.append(f"start: TEXT {' '.join(wrapper)} (call more)?\nTEXT: {_ANY_TEXT}")
    else:
        lead = f"lead[lazy]: TEXT {opening}"
        rules.append(f"start: TEXT | lead tail more\n{lead}\nTEXT: {_ANY_TEXT}")
    return "\n".join(rules) + "\n"


def check_size(grammar: str, field: str, choices: int = 1) -> None:
    """Each choice sends its own copy of the grammar to its actors."""
    limit = min(MAX_GRAMMAR_CHARACTERS, _MAX_TOTAL_CHARACTERS // choices)
    if len(grammar) > limit:
        for_choices = f" for {choices:,} choices" * (limit < MAX_GRAMMAR_CHARACTERS)
        raise RequestError(
            field,
            f"{field} makes a grammar of {len(grammar):,} characters, and the limit{for_choices} "
            f"is {limit:,}; shorten it",
        )


def check_grammar(vocabulary: LLTokenizer, grammar: str, field: str) -> None:
    """Raises RequestError if the grammar does not compile. Can take seconds, without the GIL."""
    if error := _find_compile_error(vocabulary, grammar):
        raise RequestError(field, f"{field} cannot be enforced: {error}")


@lru_cache(maxsize=128)
def _find_compile_error(vocabulary: LLTokenizer, grammar: str) -> str | None:
    # A long chain of references overflows llguidance's stack, and some patterns compile for
    # minutes. Neither can be caught, so another process tries first.
    script = Path(__file__).with_name("compile_check.py")
    limits = (_COMPILE_SECONDS, _COMPILE_STACK_MIB, _COMPILE_MEMORY_MIB)
    command = [sys.executable, "-P", str(script), *map(str, limits)]
    process = subprocess.run(command, input=grammar.encode(), capture_output=True)
    if process.returncode == -signal.SIGXCPU:
        return f"it takes more than {_COMPILE_SECONDS} s to compile"
    if not process.stdout:
        return (
            f"it is nested too deeply to compile in {_COMPILE_STACK_MIB} MiB of stack, or takes "
            f"more than {_COMPILE_MEMORY_MIB:,} MiB of memory"
        )
    if error := json.loads(process.stdout):
        return _describe_error(error)
    matcher = compile_grammar(vocabulary, grammar)
    matcher.compute_bitmask()
    return _describe_error(matcher.get_error()) if matcher.is_error() else None


def _describe_error(error: str) -> str:
    """llguidance's reason, without its position in our grammar, which the caller never saw."""
    lines = [line.strip() for line in error.replace("<non-verbose/>", "").splitlines()]
    reasons = [line for line in lines if line.startswith("error: ")] or lines
    reason = reasons[0].split("): ", 1)[-1].removeprefix("error: ")[:200]
    return next((ours for theirs, ours in _LIMIT_ERRORS.items() if theirs in reason), reason)


def _arguments_schema(function: Function, is_free: bool) -> dict[str, Any]:
    return {"type": "object"} | ({} if is_free else function.parameters or _NO_ARGUMENTS)


def _json_rule(schema: dict[str, Any] | None, lenient: bool = False) -> str:
    """If `lenient`, keywords that llguidance lacks are ignored instead of rejected."""
    options = {"x-guidance": _JSON_WHITESPACE | {"lenient": lenient}}
    return "%json " + write_json(_simplify_schema(schema or {}) | options, ensure_ascii=False)


def _simplify_schema(schema: Any) -> Any:
    """Drops what schema generators write and llguidance rejects, where it asserts nothing."""
    if not isinstance(schema, dict):
        return [*map(_simplify_schema, schema)] if isinstance(schema, list) else schema
    kept = {}
    for key, value in schema.items():
        if key in _SCHEMA_MAP_KEYWORDS and isinstance(value, dict):
            kept[key] = {name: _simplify_schema(inner) for name, inner in value.items()}
        elif key == "format" and value not in _STRING_FORMATS:
            continue
        elif key != "propertyNames" or value != {"type": "string"}:
            kept[key] = value if key in _DATA_KEYWORDS else _simplify_schema(value)
    return kept


def _literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", "\\u007f")
