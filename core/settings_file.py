"""Reads settings from the YAML file of --config, with the line of each for error messages."""

from pathlib import Path
from typing import Any

import yaml

from tandem.core.errors import TandemError, short_repr
from tandem.core.files import read_text

_MAX_CHARACTERS = 1 << 20


def read_settings(path: Path) -> tuple[dict[str, Any], dict[str, str]]:
    """The values by field name, and the file and line of each. Null means the same as absent."""
    text = read_text(path)
    if len(text) > _MAX_CHARACTERS:
        raise TandemError(f"{path} has {len(text):,} characters, too many for a file of settings")
    try:
        root = yaml.compose(text, yaml.SafeLoader)
    except yaml.MarkedYAMLError as error:
        mark = error.problem_mark or error.context_mark
        hint = "; indent with spaces" if "'\\t'" in str(error.problem) else ""
        line = mark.line + 1 if mark else 1
        raise TandemError(f"{path}, line {line}: not valid YAML: {error.problem}{hint}") from None
    except yaml.reader.ReaderError as error:
        line = text.count("\n", 0, error.position) + 1
        raise TandemError(f"{path}, line {line}: not valid YAML: {error.reason}") from None
    except RecursionError:
        raise TandemError(f"{path} is nested too deeply") from None
    if root is None or root.tag.endswith(":null"):
        return {}, {}
    if not isinstance(root, yaml.MappingNode):
        raise TandemError(f"{path}, line {root.start_mark.line + 1}: expected 'name: value' lines")
    return _entries(path, root)


def _entries(path: Path, root: yaml.MappingNode) -> tuple[dict[str, Any], dict[str, str]]:
    values, places = {}, {}
    for key, value in root.value:
        place = f"{path}, line {key.start_mark.line + 1}"
        if not isinstance(key, yaml.ScalarNode) or not isinstance(value, yaml.ScalarNode):
            name = short_repr(key.value) if isinstance(key, yaml.ScalarNode) else "a setting"
            raise TandemError(f"{place}: {name} takes one value, not a list or a section")
        name = key.value.replace("-", "_")
        if name in places:
            raise TandemError(f"{place}: {short_repr(key.value)} is set twice")
        places[name] = f"{place}: {key.value}"
        # As text, like a flag's. YAML's own guess would turn 1.10 into 1.1, and 010 into 8.
        if not value.tag.endswith(":null"):
            values[name] = value.value
    return values, places
