"""Which files of a model's folder hold its weights."""

import re
from dataclasses import dataclass
from pathlib import Path

from tandem.core.errors import TandemError
from tandem.core.files import read_json

HEAD_FOLDER = "mtp"  # where ERNIE's Paddle repositories keep the MTP head
TORCH_FILE = "pytorch_model.bin"  # which is read only for an EAGLE-3 head
_RANK = re.compile(r"\.tp(\d{1,3})")
_SHARD = re.compile(r"-\d{5}-of-(\d{5})\.")


@dataclass(frozen=True)
class Format:
    stem: str
    suffix: str

    @property
    def whole(self) -> str:
        return f"{self.stem}.{self.suffix}"

    @property
    def index(self) -> str:
        return f"{self.whole}.index.json"

    @property
    def parts(self) -> str:
        """A pattern for shards, and for the files of ranks and pipeline stages."""
        return f"{self.stem}[-.]*.{self.suffix}"


def formats(load_format: str = "auto") -> list[Format]:
    """The formats that `load_format` allows, in order of preference."""
    known = [Format("model", "safetensors"), Format("model_state", "pdparams")]
    return [format for format in known if load_format in ("auto", format.suffix)]


def weight_files(folder: Path, load_format: str = "auto") -> list[Path]:
    """The files that should be there, of which some may be missing. Empty if it has no weights."""
    for format in formats(load_format):
        # Saving a model whole over a sharded one leaves the old index behind.
        if (folder / format.whole).exists():
            return [folder / format.whole]
        if names := _indexed_shards(folder / format.index):
            return [folder / name for name in names]
        if paths := sorted(folder.glob(format.parts)):
            return _with_missing_files(paths)
    for format in formats(load_format):
        paths = sorted(folder.glob(f"[!.]*.{format.suffix}"))
        if paths := [path for path in paths if path.stem != "scheduler"]:  # a trainer's state
            return _with_missing_files(paths)
    return []


def _indexed_shards(index: Path) -> list[str]:
    weight_map = read_json(index).get("weight_map", {})
    if not isinstance(weight_map, dict):
        raise TandemError(f"{index}: weight_map must be an object")
    for name in weight_map.values():
        if not isinstance(name, str) or Path(name).name != name:
            raise TandemError(f"{index} names {name!r}, which is not a file beside it")
    return sorted(set(weight_map.values()))


def rank_of(path: Path) -> int | None:
    """The tensor-parallel rank that saved a file such as model_state.tp01.pdparams."""
    match = _RANK.search(path.name)
    return int(match[1]) if match else None


def of_rank(path: Path, rank: int) -> Path:
    return path.with_name(_RANK.sub(f".tp{rank:02}", path.name))


def _with_missing_files(paths: list[Path]) -> list[Path]:
    """Adds the files of earlier ranks and other shards that the names imply."""
    last, present = paths[-1], {rank_of(path) for path in paths}
    gaps = {of_rank(last, rank) for rank in range(rank_of(last) or 0) if rank not in present}
    is_from_one = "-00000-of-" not in paths[0].name
    if is_from_one and (shard := _SHARD.search(last.name)):
        for number in range(1, int(shard[1]) + 1):
            gaps.add(last.with_name(_SHARD.sub(f"-{number:05}-of-{shard[1]}.", last.name)))
    return sorted({*paths, *gaps})
