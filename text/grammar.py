"""Writes the grammar for structured output and tool calls, and checks that it is safe to run."""

import json
import subprocess
import sys
from functools import lru_cache
from pathlib import Path
from typing import Any

from llguidance import LLTokenizer, regex_to_lark

from tandem.core.errors import RequestError
from tandem.core.sampling import StructuredOutputs
from tandem.text.conversation import ChatOptions, Function, Tool
from tandem.text.guide import compile_grammar
from tandem.text.tool_formats import ToolFormat

MAX_GRAMMAR_CHARACTERS = 1 << 20
_TRIAL_SECONDS = 5  # of CPU time

# Free whitespace lets a model go on for ever without saying anything.
_LAYOUT = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
_NO_ARGUMENTS = {"type": "object", "additionalProperties": False}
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
    opening, closing = (
        f"<[{tags[tag]}]>" if tag in tags else _literal(tag) for tag in (form.opening, form.closing)
    )
    bodies = " | ".join(f"call{index}" for index in range(len(functions)))
    if form.opening:
        rules = [f'call: {opening} tail\ntail: "\\n" ({bodies}) "\\n" {closing}']
    else:  # Llama is trained to make one call at a time
        rules = [f"call: {bodies}"]
    several = form.opening and options.parallel_tool_calls and not isinstance(choice, Tool)
    rules.append('more: ("\\n" call)*' if several else 'more: ""')
    for index, function in enumerate(functions):
        head = f'{{"name": {_literal(function.name)}, "{form.arguments_key}": '
        schema = _arguments(function, is_free=choice == "auto" and not function.strict)
        rules.append(
            f'call{index}: {_literal(head)} args{index} "}}"\nargs{index}: {_json(schema)}'
        )

    if choice != "auto":
        rules.append("start: call more")
    elif wanted:
        rules.append(f"start: call more | answer\n{answer_rules(wanted, 'answer')}")
    elif not form.opening:
        rules.append("start: call | TEXT\nTEXT: /\\s*[^{\\s](?s:.*)/")
    elif form.opening in tags:
        wrapper = [f"(<[{tags[tag]}]> TEXT)?" for tag in form.wrapper or () if tag in tags]
        rules.append(f"start: TEXT {' '.join(wrapper)} (call more)?\nTEXT: {_ANY_TEXT}")
    else:
        lead = f"lead[lazy]: TEXT {opening}"
        rules.append(f"start: TEXT | lead tail more\n{lead}\nTEXT: {_ANY_TEXT}")
    return "\n".join(rules) + "\n"


def check_grammar(vocabulary: LLTokenizer, grammar: str, field: str) -> None:
    """May take seconds, during which it leaves the GIL to others."""
    if len(grammar) > MAX_GRAMMAR_CHARACTERS:
        raise RequestError(
            field,
            f"{field} makes a grammar of {len(grammar):,} characters, and the limit is "
            f"{MAX_GRAMMAR_CHARACTERS:,}; shorten it",
        )
    if fault := _fault(vocabulary, grammar):
        raise RequestError(field, f"{field} cannot be enforced: {fault}")


@lru_cache(maxsize=256)
def _fault(vocabulary: LLTokenizer, grammar: str) -> str | None:
    # A long chain of references overflows llguidance's stack, and some patterns compile for
    # minutes. Neither can be caught, so another process tries first.
    script = Path(__file__).with_name("grammar_trial.py")
    command = [sys.executable, "-P", str(script), str(_TRIAL_SECONDS)]
    if not subprocess.run(command, input=grammar.encode(), capture_output=True).stdout:
        return f"it is nested too deeply, or takes more than {_TRIAL_SECONDS} s to compile"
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


def _json(schema: dict[str, Any] | None) -> str:
    return "%json " + json.dumps((schema or {}) | {"x-guidance": _LAYOUT}, ensure_ascii=False)


def _literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", "\\u007f")
