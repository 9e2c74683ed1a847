"""Reading the text files of a model folder, however an editor saved them."""

import codecs
import json
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

from tandem.core.errors import TandemError

FileVersion = tuple[int, int, int]  # inode, size and mtime


def read_text(path: Path) -> str:
    """UTF-8 with or without a byte order mark, or UTF-16 with one."""
    try:
        data = path.read_bytes()
        is_utf16 = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
        return data.decode("utf-16" if is_utf16 else "utf-8-sig")
    except OSError as error:
        raise TandemError(f"cannot read {path}: {error.strerror}") from error
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise TandemError(f"{path} is not UTF-8 text (line {line}); save it so") from error


def read_json(path: Path) -> dict[str, Any]:
    """The object in a JSON file, or an empty one if there is no such file."""
    if not path.exists():
        return {}
    try:
        content = json.loads(read_text(path))
    except (ValueError, RecursionError) as error:
        raise TandemError(f"{path} is not valid JSON: {error}") from error
    if not isinstance(content, dict):
        raise TandemError(f"{path} must hold a JSON object, not {type(content).__name__}")
    return content


def file_versions(paths: Iterable[Path]) -> dict[Path, FileVersion]:
    """Of those that exist."""
    versions = {}
    for path in paths:
        with suppress(OSError):
            stat = path.stat()
            versions[path] = (stat.st_ino, stat.st_size, stat.st_mtime_ns)
    return versions
