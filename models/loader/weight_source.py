"""Weight sources, and the lazy weights that they give: in a file, on the host, or random."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Protocol, Self

import numpy as np
from numpy.typing import NDArray

from tandem.core.errors import TandemError
from tandem.models.loader.part_hashes import PartHashes
from tandem.models.quantization.fp8 import Fp8Method
from tandem.models.quantization.host_matrix import HostMatrix, Indices
from tandem.models.quantization.method import QuantMethod
from tandem.ops.device import Device
from tandem.ops.tensor import Tensor
from tandem.ops.tensor_library import Array


@dataclass(frozen=True, kw_only=True)
class LazyWeight(ABC):
    """Its shape is known at once. Any thread may ask for its values."""

    whole: tuple[int, ...]  # the shape before any slicing
    axis: int = 0
    span: range | None = None  # along that axis, if only a part is meant

    @property
    def shape(self) -> tuple[int, ...]:
        if self.span is None:
            return self.whole
        return (*self.whole[: self.axis], len(self.span), *self.whole[self.axis + 1 :])

    @property
    def indices(self) -> range:
        """Those that are meant along its `axis`."""
        return range(self.whole[self.axis]) if self.span is None else self.span

    @property
    def stored_bytes(self) -> int:
        """For the progress of a load: without scales, and with any float counted as bfloat16."""
        return 2 * math.prod(self.shape)

    def part(self, axis: int, span: range) -> Self:
        """A slice. `span` counts from the start of the whole weight, not of an earlier slice."""
        return replace(self, axis=axis, span=span)

    @abstractmethod
    def read(self, device: Device) -> Array:
        """Returns the values on the host, in the type that they were saved in."""

    def copy_to(self, device: Device, target: Tensor) -> None:
        """Copies into a bfloat16 tensor of its shape. The copy may still run when it returns."""
        device.copy_array(device.library.cast(self.read(device), "bfloat16"), target)


@dataclass(frozen=True, kw_only=True)
class SavedWeight(LazyWeight):
    read_part: Callable[[int, range], NDArray[Any]]  # some indices of an axis, contiguous

    @classmethod
    def of(cls, values: NDArray[Any]) -> Self:
        """For one that is in memory already."""
        return cls(whole=values.shape, read_part=lambda axis, span: values.take(span, axis))

    def values(self) -> NDArray[Any]:
        return self.read_part(self.axis, self.indices)

    def read(self, device: Device) -> Array:
        return device.library.from_numpy(self.values())


@dataclass(frozen=True, kw_only=True)
class QuantizedWeight(LazyWeight):
    """A matrix of codes and scales. Reading it as any other weight dequantizes it."""

    name: str
    method: QuantMethod
    decode_part: Callable[[int, range], HostMatrix]  # some indices of an axis
    # Of the whole matrix. It gives None if the groups are of neighbours.
    reordered_groups: Callable[[], Indices | None]
    first_stored_row: int | None = 0  # in a tensor that fuses several; None if its rows lie apart

    @property
    def stored_bytes(self) -> int:
        return math.prod(self.shape) * self.method.bits // 8

    def part(self, axis: int, span: range) -> Self:
        if axis and not self.method.can_split(len(span)):
            raise TandemError(
                f"each rank would have {len(span):,} inputs of {self.name}, which is quantized in "
                f"groups of {self.method.group_size}; lower --tensor-parallel-size"
            )
        return super().part(axis, span)

    def decode(self) -> HostMatrix:
        return self.decode_part(self.axis, self.indices)

    def has_scale_blocks(self, rows: int) -> bool:
        """Whether its groups' scales change only every so many rows."""
        method, first = self.method, self.first_stored_row
        if first is None or not (isinstance(method, Fp8Method) and method.group_size):
            return False
        first += 0 if self.axis else self.indices.start
        return method.block_rows % rows == first % rows == 0

    def column_groups(self) -> tuple[Indices, bool]:
        """The group of each of its columns, and whether the kernels need them rearranged: the
        whole matrix's are out of order, or this part cuts a group."""
        reordered = self.reordered_groups()
        groups = self.method.column_groups({}, self.whole[1]) if reordered is None else reordered
        is_cut = False
        if self.axis and self.span:
            groups = groups[self.span.start : self.span.stop]
            is_cut = len(self.span) % (self.method.group_size or 1) != 0
        return groups, is_cut or reordered is not None

    def read(self, device: Device) -> Array:
        return device.library.from_numpy(self.decode().dequantize())


@dataclass(frozen=True, kw_only=True)
class DerivedWeight(LazyWeight):
    """Made on the host from other weights, which are already this rank's parts."""

    compute: Callable[[], Array]

    def read(self, device: Device) -> Array:
        return self.compute()


@dataclass(frozen=True, kw_only=True)
class RandomWeight(LazyWeight):
    """Generated on the device, with the same values on every kind of device."""

    mean: float
    deviation: float
    seed: int

    def read(self, device: Device) -> Array:
        self.copy_to(device, drawn := device.empty(self.shape, "bfloat16"))
        return device.library.from_numpy(device.fetch(drawn).view(np.uint16).reshape(self.shape))

    def copy_to(self, device: Device, target: Tensor) -> None:
        inner, length = math.prod(self.whole[self.axis + 1 :]), self.whole[self.axis]
        span = self.indices
        shape = (math.prod(self.whole[: self.axis]), len(span) * inner)
        rows = device.kernels.tensor_at(target.data_ptr(), shape, "bfloat16")
        device.kernels.random_weights(
            rows, span.start * inner, length * inner, self.seed, self.mean, self.deviation
        )


class WeightSource(Protocol):
    """Weights by their published Hugging Face names, with matrices as [outputs, inputs]."""

    def has(self, name: str) -> bool: ...

    def stores(self, name: str) -> bool:
        """Like `has`, but a tied model's LM head counts even if it only repeats the embedding."""

    def weight(self, name: str) -> LazyWeight: ...

    def part_hashes(self) -> PartHashes:
        """Of what has been read so far."""

    def add_part_hashes(self, hashes: PartHashes) -> None:
        """Takes another rank's, so that `digest` need not read what that one has."""

    def digest(self) -> str:
        """Equal only for equal weights."""
