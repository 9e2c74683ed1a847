"""Tells whether a trainer has written to a checkpoint's files."""

from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple, Self

from tandem.core.files import FileVersion, file_versions
from tandem.core.foreign_checkpoints import PEFT_WEIGHTS
from tandem.core.weight_files import TORCH_FILE
from tandem.models.loader.checkpoint import UnreadableWeights

_SUFFIXES = (".safetensors", ".pdparams")


class FileVersions(NamedTuple):
    load_format: str  # which decides whether they are read at all
    by_path: dict[Path, FileVersion]

    @classmethod
    def of(cls, load_format: str, places: Iterable[Path]) -> Self:
        """Each place is a file or a folder."""
        paths = (path for place in places for path in (place, *place.glob("*")))
        weights = (p for p in paths if p.suffix in _SUFFIXES or p.name == TORCH_FILE)
        return cls(load_format, file_versions(p for p in weights if p.name != PEFT_WEIGHTS))

    def require_unchanged(self, later: "FileVersions") -> None:
        """Or a load might mix two checkpoints under the digest of one."""
        if changed := self.by_path.items() ^ later.by_path.items():
            raise UnreadableWeights(
                f"{min(changed)[0]} changed while it was loaded; wait until it is written"
            )
