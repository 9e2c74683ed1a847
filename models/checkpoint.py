"""Where weights come from: safetensors files, or a seed."""

import hashlib
import zlib
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

import xxhash
from safetensors import SafetensorError, safe_open

from tandem.core.errors import TandemError
from tandem.core.hub import WHOLE, indexed_shards
from tandem.models.architecture import EMBEDDING, OUTPUT, Shapes
from tandem.ops.libraries import Array, Library


class WeightSource(Protocol):
    def has(self, name: str) -> bool: ...

    def read(self, library: Library, name: str) -> Array: ...

    def digest(self, library: Library) -> str:
        """Equal only for equal weights."""


@dataclass(frozen=True)
class Stored:
    path: Path
    name: str
    shape: tuple[int, ...]
    dtype: str


class Checkpoint:
    """Opening it reads only the headers, and checks them against the model."""

    def __init__(self, location: Path, shapes: Shapes) -> None:
        stored = stored_tensors(location)
        is_tied = EMBEDDING in shapes and OUTPUT not in shapes
        if is_tied and OUTPUT in stored:  # saved twice, or only under this name
            stored.setdefault(EMBEDDING, stored[OUTPUT])
            shapes = shapes | {OUTPUT: shapes[EMBEDDING]}
        self._tensors: dict[str, Stored] = {}
        for name, shape in shapes.items():
            tensor = stored.get(name) or stored.get(name.removeprefix("model."))
            if tensor is None:
                raise TandemError(
                    f"the checkpoint in {location} lacks {name} of shape {list(shape)}"
                )
            if tensor.shape != shape:
                raise TandemError(
                    f"{tensor.path}: {name} has shape {list(tensor.shape)}, "
                    f"but config.json implies {list(shape)}"
                )
            if tensor.dtype not in ("BF16", "F16", "F32"):
                raise TandemError(f"{tensor.path}: {name} is {tensor.dtype}, not BF16, F16 or F32")
            self._tensors[name] = tensor

    def has(self, name: str) -> bool:
        return name in self._tensors

    def read(self, library: Library, name: str) -> Array:
        return library.read(self._tensors[name].path, self._tensors[name].name)

    def digest(self, library: Library) -> str:
        digest = xxhash.xxh3_128()
        for path in sorted({tensor.path for tensor in self._tensors.values()}):
            with path.open("rb") as file:
                while piece := file.read(1 << 20):
                    digest.update(piece)
        return digest.hexdigest()


class DummyWeights:
    """Random, and the same in every process with the same tensor library and device."""

    def __init__(self, shapes: Shapes) -> None:
        self._shapes = shapes

    def has(self, name: str) -> bool:
        return name in self._shapes

    def read(self, library: Library, name: str) -> Array:
        shape = self._shapes[name]
        mean = 1.0 if "norm" in name else 0.0
        return library.normal(shape, mean, shape[-1] ** -0.5, zlib.crc32(name.encode()) >> 1)

    def digest(self, library: Library) -> str:
        return (
            f"dummy-{library.name}-{hashlib.sha256(repr(self._shapes).encode()).hexdigest()[:16]}"
        )


def stored_tensors(location: Path) -> dict[str, Stored]:
    """What a safetensors file holds, or those of a model's folder."""
    paths = _weight_files(location) if location.is_dir() else [location]
    return {tensor.name: tensor for path in paths for tensor in _header(path)}


def _weight_files(folder: Path) -> list[Path]:
    # Saving a model whole over a sharded one leaves the old index behind.
    names = [WHOLE] if (folder / WHOLE).exists() else indexed_shards(folder)
    paths = [folder / name for name in names] or sorted(folder.glob("[!.]*.safetensors"))
    if not paths:
        raise TandemError(
            f"{folder} has no .safetensors weights; convert them to that format, "
            "or use --load-format dummy for random ones"
        )
    return paths


def _header(path: Path) -> list[Stored]:
    if not path.exists():
        raise TandemError(f"{path} is missing; download the model again")
    try:
        with safe_open(path, framework="numpy") as file:
            slices = {name: file.get_slice(name) for name in file.keys()}  # noqa: SIM118
            return [Stored(path, n, tuple(s.get_shape()), s.get_dtype()) for n, s in slices.items()]
    except (SafetensorError, OSError) as error:
        raise TandemError(f"{path} is damaged ({error}); download it again") from error
