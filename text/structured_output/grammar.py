"""Writes Lark grammars for structured output, and checks that they are safe."""

import json
import marshal
import signal
import subprocess
import sys
from functools import lru_cache, partial
from pathlib import Path
from typing import Any

from llguidance import LLTokenizer, regex_to_lark

from tandem.core.errors import RequestError
from tandem.core.sampling_params import MAX_GRAMMAR_CHARACTERS, StructuredOutputs
from tandem.text.structured_output.grammar_state import (
    PARSER_LIMITS,
    compile_grammar,
    describe_error,
)
from tandem.text.structured_output.rewriting import Unenforceable, rewriting
from tandem.text.structured_output.rewriting import literal as literal
from tandem.text.structured_output.schema.evaluator import Options
from tandem.text.structured_output.schema.writer import rewrite_schema
from tandem.text.structured_output.user_grammar import nested_grammar

_MAX_TOTAL_CHARACTERS = 32 << 20  # over all the choices of a request
_COMPILE_SECONDS = 5  # of CPU time
_COMPILE_STACK_MIB, _COMPILE_MEMORY_MIB = 1, 1024
_MARSHAL_VERSION = 2  # the last whose bytes do not depend on reference counts

# Free whitespace lets a model go on for ever without saying anything.
_JSON_WHITESPACE = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}


def structured_output_grammar(constraint: StructuredOutputs, rule: str = "start") -> str:
    """Raises RequestError, naming structured_outputs, for a part that cannot be enforced."""
    if constraint.choice:
        return f"{rule}: CHOICE\nCHOICE: {' | '.join(map(literal, constraint.choice))}\n"
    if constraint.regex is not None:
        return f"{rule}: /{regex_to_lark(constraint.regex or '()', 'dw')}/\n"
    options = Options(closes_objects=constraint.disable_additional_properties)
    with rewriting("structured_outputs"):
        if constraint.grammar is not None:
            body = nested_grammar(constraint.grammar, partial(_json_rule, options=options))
        else:
            schema = {"type": "object"} if constraint.json_object else constraint.json_schema
            body = _json_rule(schema, options)
    return f"{rule}: {body}\n"


def json_rule(schema: dict[str, Any] | None, lenient: bool = False) -> str:
    """For a tool. What cannot be enforced is dropped if `lenient`, and else raises RequestError."""
    with rewriting("tools"):
        return _json_rule(schema or {}, Options(lenient=lenient))


def _json_rule(schema: Any, options: Options) -> str:
    """Many requests in a row tend to have the same schema."""
    if packed := _pack(schema):
        return _packed_json_rule(packed, options)
    return rewritten_json_rule(rewrite_schema(schema, options))


def _pack(schema: Any) -> bytes | None:
    """Unlike equality, these bytes tell 1 from true, and one order of the keys from another."""
    try:
        packed = marshal.dumps(schema, _MARSHAL_VERSION)
    except ValueError:  # nested too deeply, or with a subclass of a built-in type
        return None
    return packed if marshal.loads(packed) == schema else None  # NumPy's values turn into bytes


@lru_cache(maxsize=16)
def _packed_json_rule(packed: bytes, options: Options) -> str:
    return rewritten_json_rule(rewrite_schema(marshal.loads(packed), options))


def rewritten_json_rule(schema: dict[str, Any]) -> str:
    """For a schema that `rewrite_schema` has written, or a part of one."""
    rewritten = schema | {"x-guidance": schema.get("x-guidance", {}) | _JSON_WHITESPACE}
    pieces, size = ["%json "], 0
    for piece in json.JSONEncoder(ensure_ascii=False, separators=(",", ":")).iterencode(rewritten):
        pieces.append(piece)
        if (size := size + len(piece)) > MAX_GRAMMAR_CHARACTERS:
            raise Unenforceable(
                f"a schema makes a grammar of more than {MAX_GRAMMAR_CHARACTERS:,} characters, "
                "which is the limit; shorten it"
            )
    return "".join(pieces)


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
    limits = (
        _COMPILE_SECONDS,
        _COMPILE_STACK_MIB,
        _COMPILE_MEMORY_MIB,
        PARSER_LIMITS.max_items_in_row,
    )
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
        return describe_error(error, grammar)
    matcher = compile_grammar(vocabulary, grammar)
    matcher.compute_bitmask()
    return describe_error(matcher.get_error(), grammar) if matcher.is_error() else None
