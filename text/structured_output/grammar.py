"""Writes the grammar for structured output and tool calls, and checks that it is safe to run."""

import json
import signal
import subprocess
import sys
from functools import lru_cache
from pathlib import Path
from typing import Any

from llguidance import LLTokenizer, regex_to_lark

from tandem.core.errors import RequestError
from tandem.core.sampling_params import StructuredOutputs
from tandem.text.chat.messages import ChatOptions, Function, Tool
from tandem.text.structured_output.grammar_state import compile_grammar
from tandem.text.tool_calls.formats import ToolFormat

MAX_GRAMMAR_CHARACTERS = 1 << 20
_MOST_IN_ALL = 32 << 20
_TRIAL_SECONDS = 5  # of CPU time

# Free whitespace lets a model go on for ever without saying anything.
_LAYOUT = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
_NO_ARGUMENTS = {"type": "object", "additionalProperties": False}
# Those that llguidance enforces.
_FORMATS = (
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
_BY_NAME = ("properties", "patternProperties", "$defs", "definitions")
_DATA = ("const", "enum", "default", "examples")
_ANY_TEXT = "/(?s:.*)/"


def answer_rules(wanted: StructuredOutputs, rule: str = "start") -> str:
    if wanted.choice:
        return f"{rule}: CHOICE\nCHOICE: {' | '.join(map(_literal, wanted.choice))}\n"
    if wanted.regex is not None:
        return f"{rule}: /{regex_to_lark(wanted.regex or '()', 'dw')}/\n"
    return f"{rule}: {_json({'type': 'object'} if wanted.json_object else wanted.json_schema)}\n"


def constrains_calls(options: ChatOptions) -> bool:
    is_strict = any(tool.function.strict for tool in options.offered)
    return is_strict or options.tool_choice not in ("auto", "none")


def tool_rules(
    options: ChatOptions, form: ToolFormat, tags: dict[str, int], wanted: StructuredOutputs | None
) -> str:
    """`tags` has the format's markers that are special tokens, which no literal would match."""
    choice, functions = options.tool_choice, [tool.function for tool in options.offered]
    if isinstance(choice, Tool):
        functions = [function for function in functions if function.name == choice.function.name]
    named = {tag: f"tag{index}" for index, tag in enumerate(tags)}
    opening, closing = (named.get(tag) or _literal(tag) for tag in (form.opening, form.closing))
    bodies = " | ".join(f"call{index}" for index in range(len(functions)))
    if form.opening:
        rules = [f'call: {opening} tail\ntail: "\\n" ({bodies}) "\\n" {closing}']
    else:  # Llama is trained to make one call at a time
        rules = [f"call: {bodies}"]
    rules += [f"{rule}: <[{tags[tag]}]>" for tag, rule in named.items()]
    several = form.opening and options.parallel_tool_calls and not isinstance(choice, Tool)
    rules.append('more: ("\\n" call)*' if several else 'more: ""')
    for index, function in enumerate(functions):
        head = f'{{"name": {_literal(function.name)}, "{form.arguments_key}": '
        schema = _arguments(function, is_free=choice == "auto" and not function.strict)
        rules.append(f'call{index}: {_literal(head)} args{index} "}}"')
        rules.append(f"args{index}: {_json(schema, lenient=not function.strict)}")

    if choice != "auto":
        rules.append("start: call more")
    elif wanted:
        rules.append(f"start: call more | answer\n{answer_rules(wanted, 'answer')}")
    elif not form.opening:
        rules.append("start: call | TEXT\nTEXT: /\\s*[^{\\s](?s:.*)/")
    elif form.opening in tags:
        wrapper = [f"({named[tag]} TEXT)?" for tag in form.wrapper or () if tag in tags]
        rules.append(f"start: TEXT {' '.join(wrapper)} (call more)?\nTEXT: {_ANY_TEXT}")
    else:
        lead = f"lead[lazy]: TEXT {opening}"
        rules.append(f"start: TEXT | lead tail more\n{lead}\nTEXT: {_ANY_TEXT}")
    return "\n".join(rules) + "\n"


def check_size(grammar: str, field: str, choices: int = 1) -> None:
    """Each choice takes a copy to its actors."""
    most = min(MAX_GRAMMAR_CHARACTERS, _MOST_IN_ALL // choices)
    if len(grammar) > most:
        among = f" for {choices:,} choices" * (most < MAX_GRAMMAR_CHARACTERS)
        raise RequestError(
            field,
            f"{field} makes a grammar of {len(grammar):,} characters, and the limit{among} is "
            f"{most:,}; shorten it",
        )


def check_grammar(vocabulary: LLTokenizer, grammar: str, field: str) -> None:
    """May take seconds, during which it leaves the GIL to others."""
    if fault := _fault(vocabulary, grammar):
        raise RequestError(field, f"{field} cannot be enforced: {fault}")


@lru_cache(maxsize=128)
def _fault(vocabulary: LLTokenizer, grammar: str) -> str | None:
    # A long chain of references overflows llguidance's stack, and some patterns compile for
    # minutes. Neither can be caught, so another process tries first.
    script = Path(__file__).with_name("compile_check.py")
    command = [sys.executable, "-P", str(script), str(_TRIAL_SECONDS)]
    trial = subprocess.run(command, input=grammar.encode(), capture_output=True)
    if trial.returncode == -signal.SIGXCPU:
        return f"it takes more than {_TRIAL_SECONDS} s to compile"
    if not trial.stdout:
        return "it is nested too deeply, or takes too much memory"
    if error := json.loads(trial.stdout):
        return _plain(error)
    matcher = compile_grammar(vocabulary, grammar)
    matcher.compute_bitmask()
    return _plain(matcher.get_error()) if matcher.is_error() else None


def _plain(error: str) -> str:
    """Without the place in our own grammar, which the caller has never seen."""
    lines = [line.strip() for line in error.replace("<non-verbose/>", "").splitlines()]
    reasons = [line for line in lines if line.startswith("error: ")] or lines
    return reasons[0].split("): ", 1)[-1].removeprefix("error: ")[:200]


def _arguments(function: Function, is_free: bool) -> dict[str, Any]:
    return {"type": "object"} | ({} if is_free else function.parameters or _NO_ARGUMENTS)


def _json(schema: dict[str, Any] | None, lenient: bool = False) -> str:
    """If `lenient`, keywords that llguidance lacks are passed over and not refused."""
    options = {"x-guidance": _LAYOUT | {"lenient": lenient}}
    return "%json " + json.dumps(_essence(schema or {}) | options, ensure_ascii=False)


def _essence(schema: Any) -> Any:
    """Without what schema generators write, llguidance refuses, and JSON Schema does not assert."""
    if not isinstance(schema, dict):
        return [*map(_essence, schema)] if isinstance(schema, list) else schema
    kept = {}
    for key, value in schema.items():
        if key in _BY_NAME and isinstance(value, dict):
            kept[key] = {name: _essence(inner) for name, inner in value.items()}
        elif key == "format" and value not in _FORMATS:
            continue
        elif key != "propertyNames" or value != {"type": "string"}:
            kept[key] = value if key in _DATA else _essence(value)
    return kept


def _literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", "\\u007f")
