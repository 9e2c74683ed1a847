"""Reads records from JSON Lines or a JSON array, each with its place for error messages."""

import json
import re
from collections.abc import Iterable, Iterator
from difflib import get_close_matches
from functools import lru_cache
from pathlib import Path

from tandem.core.errors import TandemError, short_repr
from tandem.core.files import read_text


def read_lines(path: Path) -> str:
    """The text, with every kind of line ending made a line feed."""
    text = re.sub("\r\n?", "\n", read_text(path))
    if "\0" in text:
        raise TandemError(f"{path} is not UTF-8 text (it has zero bytes); save it so")
    return text


def json_records(path: Path, text: str) -> Iterator[tuple[str, object]]:
    for line, value in _json_values(path, text):
        if isinstance(value, list):
            for number, item in enumerate(value, 1):
                yield f"{path}, line {line}, item {number}", item
        else:
            yield f"{path}, line {line}", value


def refuse_misspellings(place: str, unknown: Iterable[str], lacking: tuple[str, ...]) -> None:
    """Records may carry keys of their own, so only one that is close to a key they lack is bad."""
    for key in unknown:
        if nearest := _nearest(key, lacking):
            raise TandemError(
                f"{place}: {short_repr(key)} is not a known key; did you mean {nearest!r}?"
            )


@lru_cache(maxsize=1024)  # every record of a large file has the same few keys
def _nearest(key: str, names: tuple[str, ...]) -> str | None:
    for name in get_close_matches(key.lower(), names, 1, cutoff=0.8):
        if not key.startswith(f"{name}_"):  # such as prompt_id
            return name
    return None


def _json_values(path: Path, text: str) -> Iterator[tuple[int, object]]:
    """One value a line, or values over several lines, with the line on which each starts."""
    decoder, start_of_value = json.JSONDecoder(), re.compile(r"[^\s\ufeff]")
    line, counted, end = 1, 0, 0
    while found := start_of_value.search(text, end):
        line, counted = line + text.count("\n", counted, found.start()), found.start()
        try:
            value, end = decoder.raw_decode(text, found.start())
        except (ValueError, RecursionError) as error:
            reason, noticed = getattr(error, "msg", error), getattr(error, "lineno", line)
            where = f", noticed on line {noticed}" if noticed != line else ""
            raise TandemError(f"{path}, line {line}: not valid JSON ({reason}{where})") from None
        yield line, value
