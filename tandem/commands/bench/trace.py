"""Requests from a JSON Lines trace."""

import re
from dataclasses import replace
from datetime import UTC, datetime
from pathlib import Path
from typing import Annotated, Any

from pydantic import AliasChoices, BaseModel, Field, ValidationError, field_validator

from tandem.commands.bench.workload import MAX_TOKENS, Prompt, RequestSpec
from tandem.core.errors import TandemError, first_validation_error, short_repr
from tandem.core.json_records import json_records, read_lines, refuse_misspellings

_INPUT_KEYS = ("input_tokens", "input_length", "input_len", "prompt_tokens", "prompt_len")
_OUTPUT_KEYS = (
    *("output_tokens", "output_length", "output_len"),
    *("completion_tokens", "max_completion_tokens", "max_tokens"),
)
# A record needs no more than one key of a group.
_KEY_GROUPS = (
    ("prompt", "text", "messages", *_INPUT_KEYS),
    _OUTPUT_KEYS,
    ("timestamp",),
    ("hash_ids",),
)
_KNOWN_KEYS = frozenset(key for group in _KEY_GROUPS for key in group)
_UNIX_MILLISECONDS = 1e11  # as Unix seconds, a date after the year 5000

_Count = Annotated[int, Field(ge=1, le=MAX_TOKENS)]


class _Record(BaseModel):
    """Other keys, such as an id or a source, are ignored."""

    messages: list[dict[str, Any]] = Field([], fail_fast=True)
    prompt: str | list[int] = Field("", validation_alias=AliasChoices("prompt", "text"))
    input_tokens: _Count = Field(0, validation_alias=AliasChoices(*_INPUT_KEYS))
    output_tokens: _Count = Field(0, validation_alias=AliasChoices(*_OUTPUT_KEYS))
    timestamp: Annotated[float, Field(allow_inf_nan=False)] | datetime | None = None
    hash_ids: tuple[int, ...] = ()

    @field_validator("input_tokens", "output_tokens", "timestamp", mode="before")
    @classmethod
    def _reject_bool(cls, value: object) -> object:
        if isinstance(value, bool):
            raise ValueError("it must be a number")
        return value


def read_trace(path: Path, endpoint: str, unit: str | None, needs_times: bool) -> list[RequestSpec]:
    """With `needs_times`, requests that have timestamps get `seconds` and are sorted by it."""
    items, stamps, keys = [], [], set[str]()
    for place, fields in json_records(path, read_lines(path)):
        fields = {"prompt": fields} if isinstance(fields, str) else fields
        if not isinstance(fields, dict):
            raise TandemError(f"{place}: a record must be an object or a string")
        record = _parse_record(place, fields)
        prompt = _pick_prompt(place, record, endpoint)
        items.append(RequestSpec(prompt, record.output_tokens, hash_ids=record.hash_ids))
        stamps.append((place, record.timestamp))
        keys.update(fields)
    if not items:
        raise TandemError(f"{path} has no requests; give one JSON object on each line")
    if not needs_times or all(stamp is None for _, stamp in stamps):
        return items
    times = [_timestamp_seconds(place, stamp, unit, keys) for place, stamp in stamps]
    first = min(times)
    timed = [replace(item, seconds=time - first) for item, time in zip(items, times, strict=True)]
    return sorted(timed, key=lambda item: item.seconds or 0)


def _parse_record(place: str, fields: dict[str, Any]) -> _Record:
    # Exported tables have null or an empty string in their empty cells.
    given = {key: value for key, value in fields.items() if value not in (None, "")}
    missing = tuple(key for group in _KEY_GROUPS if given.keys().isdisjoint(group) for key in group)
    refuse_misspellings(place, (key for key in given if key not in _KNOWN_KEYS), missing)
    try:
        return _Record.model_validate(given)
    except ValidationError as error:
        raise TandemError("{}: {} {}".format(place, *first_validation_error(error))) from None


def _pick_prompt(place: str, record: _Record, endpoint: str) -> Prompt | int:
    if record.messages and endpoint == "chat":
        for role in (message.get("role") for message in record.messages):
            # Servers differ in the roles that they know, so only the form is checked.
            if not (isinstance(role, str) and re.fullmatch("[a-z_]+", role)):
                raise TandemError(
                    f"{place}: a message needs a role like 'user'; got {short_repr(role)}"
                )
        return record.messages
    if record.prompt:
        if isinstance(record.prompt, list) and endpoint == "chat":
            raise TandemError(f"{place}: a prompt of token ids needs --endpoint completions")
        return record.prompt
    if record.messages:
        raise TandemError(f"{place}: messages need --endpoint chat")
    if not record.input_tokens:
        raise TandemError(f"{place}: a record needs prompt, messages or input_tokens")
    return record.input_tokens


def _timestamp_seconds(
    place: str, stamp: float | datetime | None, unit: str | None, keys: set[str]
) -> float:
    if stamp is None:
        raise TandemError(f"{place}: others have a timestamp; add one here, or give a --rate")
    if isinstance(stamp, datetime):
        return stamp.replace(tzinfo=stamp.tzinfo or UTC).timestamp()
    if unit is None and ("hash_ids" in keys or stamp > _UNIX_MILLISECONDS):
        unit = "ms"
    if unit is None and "input_length" in keys:  # a key of Mooncake's format, but no hash_ids
        raise TandemError(f"{place}: the timestamp's unit is unclear; give --time-unit s or ms")
    return stamp / 1000 if unit == "ms" else stamp
