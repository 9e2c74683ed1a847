"""JSON documents inside a request or a config, such as a schema, and their limits.

A C function that walks a document holds the GIL until it is done, and so stalls every stream of the
process. Large documents are therefore parsed and written by Python code, which gives way.
"""

import json
import re
from collections.abc import Callable, Iterable
from itertools import chain
from json.scanner import py_make_scanner  # type: ignore[attr-defined]
from types import SimpleNamespace
from typing import Annotated, Any, NoReturn

from pydantic import GetPydanticSchema, JsonValue
from pydantic_core import from_json
from pydantic_core.core_schema import any_schema

from tandem.core.errors import RequestError

# Pydantic does not walk the values: whoever reads them checks them, within limits of its own.
JsonObject = dict[str, Annotated[JsonValue, GetPydanticSchema(lambda *_: any_schema())]]

MAX_JSON_VALUES = 250_000
_FRACTION_VALUES = 10  # a float takes about so many times as long to write
_MAX_MODEL_KEYS = 1024
_MAX_DEPTH = 200  # from_json's own
_TOO_DEEP = f"it is nested more than {_MAX_DEPTH} deep"
_NATIVE_PUNCTUATION = 50_000  # from_json takes up to 1 µs for each
_LONG_NUMBER = b"1" * 100  # and a time that grows with the square of a number's length
_DIGITS_AS_ONES = bytes.maketrans(b"0123456789", b"1" * 10)
_SCAN_BYTES = 1 << 20
# An escaped backslash, a pair of surrogates, or else a lone one.
_SURROGATE = re.compile(r"\\(?:\\|ud[89ab]..\\ud[c-f]..|(ud[89a-f]))", re.IGNORECASE)


def parse_json(data: bytes) -> Any:
    """Raises ValueError with the reason."""
    try:
        if _is_quick_to_parse(data):
            return from_json(data, allow_inf_nan=False)
        return _parse_in_python(data.decode())
    except ValueError as error:
        raise ValueError(str(error).replace("recursion limit exceeded", _TOO_DEEP)) from None


def write_json(value: object, **options: Any) -> str:
    """As json.dumps, in Python."""
    return "".join(json.JSONEncoder(**options).iterencode(value))


def count_values(value: object) -> int:
    """Stops counting once past MAX_JSON_VALUES. Numbers that are slow to write count as several."""
    count = 0
    containers: list[Iterable[object]] = [[value]]
    for item in chain.from_iterable(containers):
        count += 1
        if isinstance(item, dict):
            containers.append(item.values())
        elif isinstance(item, list):
            containers.append(item)
        elif isinstance(item, float):
            count += _FRACTION_VALUES - 1
        elif isinstance(item, int) and item.bit_length() > 64:
            count += item.bit_length() - 1
        if count > MAX_JSON_VALUES:
            break
    return count


def check_value_count(field: str, count: int) -> None:
    """For what goes to pydantic or to a chat template, whose C calls nothing can interrupt."""
    if count > MAX_JSON_VALUES:
        raise RequestError(
            field,
            f"{field} has more than {MAX_JSON_VALUES:,} JSON values, where a fraction counts as "
            f"{_FRACTION_VALUES} and an integer of more than 64 bits as its bits; shorten it",
        )


def check_key_count(fields: object) -> object:
    """For a model that keeps or refuses each unknown key, all in one C call."""
    if isinstance(fields, dict) and len(fields) > _MAX_MODEL_KEYS:
        raise ValueError(f"it has {len(fields):,} keys, and the limit is {_MAX_MODEL_KEYS:,}")
    return fields


def _is_quick_to_parse(data: bytes) -> bool:
    punctuation = 0
    for start in range(0, len(data), _SCAN_BYTES):
        part = data[start : start + _SCAN_BYTES]
        plain = part.translate(_DIGITS_AS_ONES, b",:[{")
        punctuation += len(part) - len(plain)
        if punctuation > _NATIVE_PUNCTUATION or (start and _LONG_NUMBER in plain):
            return False
    return True


def _parse_in_python(text: str) -> Any:
    """Accepts what from_json does."""
    depth = 0

    def nested(parse: Callable[..., Any]) -> Callable[..., Any]:
        def parse_one_deeper(*arguments: Any) -> Any:
            nonlocal depth
            if (depth := depth + 1) > _MAX_DEPTH:
                raise ValueError(_TOO_DEEP)
            parsed = parse(*arguments)
            depth -= 1
            return parsed

        return parse_one_deeper

    for escape in _SURROGATE.finditer(text):
        if escape[1]:
            raise ValueError(f"it has a lone surrogate at character {escape.start():,}")
    decoder: Any = json.JSONDecoder(parse_constant=_refuse_constant, object_pairs_hook=_as_dict)
    decoder.parse_array = nested(decoder.parse_array)
    decoder.parse_object = nested(decoder.parse_object)
    # It would keep every key in one dict, whose growth is a long C call.
    decoder.memo = SimpleNamespace(setdefault=lambda key, _: key, clear=lambda: None)
    decoder.scan_once = py_make_scanner(decoder)
    return decoder.decode(text)


def _as_dict(pairs: list[tuple[str, object]]) -> dict[str, object]:
    """No field may have more members, and growing a larger dict is itself a long C call."""
    if len(pairs) > MAX_JSON_VALUES:
        raise ValueError(f"an object has {len(pairs):,} members; the limit is {MAX_JSON_VALUES:,}")
    return {key: value for key, value in pairs}  # noqa: C416


def _refuse_constant(name: str) -> NoReturn:
    raise ValueError(f"{name} is not a JSON number")
