"""A checkpoint's files as a weight source."""

import ctypes
import math
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import xxhash
from numpy.typing import NDArray

from tandem.core.errors import TandemError
from tandem.core.foreign_checkpoints import refuse_gguf, refuse_torch_pickles
from tandem.core.weight_files import TORCH_FILE, weight_files
from tandem.models.architecture import EMBEDDING, LM_HEAD
from tandem.models.loader.mapped_matrix import StoredPart
from tandem.models.loader.part_hashes import (
    PartHash,
    PartHashes,
    PartsDiffer,
    hash_values,
    whole_hash,
)
from tandem.models.loader.pdparams import read_pdparams_header
from tandem.models.loader.quantized_mapping import QuantizedMapping
from tandem.models.loader.stored_tensor import StoredTensor, read_safetensors_header
from tandem.models.loader.torch_pickle import read_torch_header
from tandem.models.loader.unused_tensors import refuse_adapter_tensors, refuse_unused
from tandem.models.loader.weight_mapping import WeightMapping, model_name
from tandem.models.loader.weight_source import LazyWeight, QuantizedWeight, SavedWeight
from tandem.models.quantization.config import QuantConfig
from tandem.models.quantization.host_matrix import HostMatrix, Indices
from tandem.models.specs.shapes import Shapes
from tandem.models.specs.stored_layout import AS_ASKED, StoredLayout

_TRIM_VALUES = 8 << 20  # values read between two trims of the heap


class UnreadableWeights(TandemError):
    """An error in the files that shows only once their values are read."""


class Checkpoint:
    """Opening it finds where each tensor lies, and checks it against the model. No values are
    read until they are asked for, and none are kept.

    `shapes` may be those of a part, such as an MTP head. A whole model must use all that is there,
    but may have a value head if its config.json says that it generates (`is_generator`).
    """

    def __init__(
        self,
        location: Path,
        shapes: Shapes,
        load_format: str = "auto",
        skipped_layers: Iterable[int] = (),
        is_generator: bool = False,
        quantization: QuantConfig | None = None,
        layout: StoredLayout = AS_ASKED,
        tensors: list[StoredTensor] | None = None,  # in place of those in the files
    ) -> None:
        tensors = _list_tensors(location, load_format) if tensors is None else tensors
        refuse_adapter_tensors(tensors)
        quantized = QuantizedMapping(location, tensors, quantization, layout)
        tied_head = {LM_HEAD: shapes[EMBEDDING]} if EMBEDDING in shapes else {}
        self._matrices = quantized.matrices(shapes | tied_head)
        mapping = WeightMapping(location, quantized.other_tensors(), shapes, layout)
        self._weights = mapping.weights(self._matrices)
        if EMBEDDING in shapes:
            refuse_unused(mapping.unused, skipped_layers, is_generator, layout.unused)
            if quantization and quantization.has_quantized_weights and not self._matrices:
                raise TandemError(
                    f"config.json has a quantization_config for {quantization.name}, but no matrix "
                    f"in {location} is quantized; take out that key, or give "
                    "--hf-overrides '{\"quantization_config\": null}'"
                )
        self._location = location
        self._is_tied = LM_HEAD not in shapes
        self._hashes: PartHashes = {}
        self._values_since_trim = 0
        self.unused = mapping.unused  # tensors that the model does not use, by its names

    def has(self, name: str) -> bool:
        """An LM head that only repeats a tied model's embedding does not count."""
        if name == LM_HEAD and self._is_tied and self.stores(name):
            return self._hash(LM_HEAD) != self._hash(EMBEDDING)
        return self.stores(name)

    def stores(self, name: str) -> bool:
        return name in self._weights or name in self._matrices

    def weight(self, name: str) -> LazyWeight:
        if matrix := self._matrices.get(name):
            return QuantizedWeight(
                whole=matrix.shape,
                name=name,
                method=matrix.method,
                decode_part=partial(self._decode, name),
                reordered_groups=partial(self._reordered_groups, name),
                first_stored_row=matrix.rows.span.start if matrix.rows.groups == 1 else None,
            )
        return SavedWeight(whole=self._weights[name].whole, read_part=partial(self._values, name))

    def read_samples(self) -> None:
        """Reads the first row of each kind of matrix, in one early and one late layer. If all ranks
        do, their hashes show a node with another fine-tune, which their shares would not."""
        shapes = {name: each.whole for name, each in self._weights.items()}
        shapes |= {name: each.shape for name, each in self._matrices.items()}
        names = sorted(name for name, shape in shapes.items() if len(shape) == 2)
        by_kind = ({re.sub(r"\d+", "", name): name for name in n} for n in (names, names[::-1]))
        for name in {name for each in by_kind for name in each.values()}:
            (self._stored_part if name in self._matrices else self._values)(name, 0, range(1))

    def part_hashes(self) -> PartHashes:
        return {name: list(parts) for name, parts in self._hashes.items()}

    def add_part_hashes(self, hashes: PartHashes) -> None:
        for name, parts in hashes.items():
            self._hashes.setdefault(name, []).extend(parts)

    def digest(self) -> str:
        """A hash of the values, whatever their layout. Weights that have been read, here or in
        parts by the ranks whose hashes were added, are not read again."""
        digest = xxhash.xxh3_128()
        for name in filter(self.has, sorted([*self._weights, *self._matrices])):
            digest.update(name.encode() + self._hash(name).to_bytes(8))
        return digest.hexdigest()

    def _values(self, name: str, axis: int, span: range) -> NDArray[Any]:
        weight = self._weights[name].share(axis, span)
        self._trim_before(math.prod(weight.shape))
        with _reading():
            values = weight.read()
        self._record(name, axis, span, hash_values(values, [*[0] * axis, span.start]))
        return values

    def _stored_part(self, name: str, axis: int, span: range) -> StoredPart:
        matrix = self._matrices[name]
        self._trim_before(len(span) * matrix.shape[1 - axis])
        with _reading():
            part = matrix.read(axis, span)
        self._record(name, axis, span, part.hash)
        return part

    def _decode(self, name: str, axis: int, span: range) -> HostMatrix:
        with _reading():
            return self._matrices[name].decode(self._stored_part(name, axis, span))

    def _reordered_groups(self, name: str) -> Indices | None:
        with _reading():
            return self._matrices[name].reordered_groups()

    def _trim_before(self, values: int) -> None:
        self._values_since_trim += values
        if self._values_since_trim >= _TRIM_VALUES:  # so always before a large tensor
            self._values_since_trim = 0
            _trim_heap()

    def _record(self, name: str, axis: int, span: range, value: int) -> None:
        self._hashes.setdefault(name, []).append(PartHash(axis, span.start, span.stop, value))

    def _hash(self, name: str) -> int:
        matrix = self._matrices.get(name)
        shape = matrix.shape if matrix else self._weights[name].whole
        try:
            while (value := whole_hash(self._hashes.get(name, ()), shape)) is None:
                (self._stored_part if matrix else self._values)(name, 0, range(shape[0]))
        except PartsDiffer:
            raise UnreadableWeights(
                f"the ranks of one actor have read different values for {name}; put the same "
                f"checkpoint in {self._location} on every node"
            ) from None
        self._hashes[name] = [PartHash(0, 0, shape[0], value)]  # in place of all ranks' parts
        return value


@contextmanager
def _reading() -> Iterator[None]:
    try:
        yield
    except TandemError as error:
        raise UnreadableWeights(str(error)) from error


def stored_tensors(
    location: Path, load_format: str = "auto", layout: StoredLayout = AS_ASKED
) -> dict[str, StoredTensor]:
    """What a file or a model's folder holds, with `model.` in place of any other prefix."""
    return {model_name(tensor, layout): tensor for tensor in _list_tensors(location, load_format)}


def _list_tensors(location: Path, load_format: str) -> list[StoredTensor]:
    paths = weight_files(location, load_format) if location.is_dir() else [location]
    if not paths:
        if not weight_files(location):
            refuse_torch_pickles(location, location.iterdir())
            refuse_gguf(location, location.iterdir())
        kinds = ".safetensors or .pdparams" if load_format == "auto" else f".{load_format}"
        raise TandemError(
            f"{location} has no {kinds} weights; convert them to that format, "
            "or use --load-format dummy for random ones"
        )
    return [tensor for path in paths for tensor in read_header(path)]


def read_header(path: Path) -> list[StoredTensor]:
    if not path.exists():
        raise TandemError(f"{path} is missing; download the model again")
    try:
        with path.open("rb") as file:
            if file.read(64).startswith(b"version https://git-lfs"):
                raise TandemError(f"{path} is damaged (only a Git LFS pointer); run `git lfs pull`")
            file.seek(0)
            if path.suffix == ".pdparams":
                return read_pdparams_header(file)
            if path.name == TORCH_FILE:
                return read_torch_header(file)
            return read_safetensors_header(file)
    except OSError as error:
        raise TandemError(f"cannot read {path}: {error.strerror or error}") from error


def _trim_heap() -> None:
    """glibc keeps freed tensors that lie between small objects, which adds up over the layers."""
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)
