"""Weight sources, and the lazy weights that they give: in a file, on the host, or random."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Protocol, Self

import numpy as np
from numpy.typing import NDArray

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
    values: Callable[[], NDArray[Any]]  # reads the whole weight, before any slicing

    def read(self, device: Device) -> Array:
        array = device.library.from_numpy(self.values())
        return array if self.span is None else device.library.part(array, self.axis, self.span)


@dataclass(frozen=True, kw_only=True)
class HostWeight(LazyWeight):
    """Made on the host from another weight, which is already this rank's part."""

    array: Array

    def read(self, device: Device) -> Array:
        return self.array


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
        span = range(length) if self.span is None else self.span
        shape = (math.prod(self.whole[: self.axis]), len(span) * inner)
        rows = device.kernels.tensor_at(target.data_ptr(), shape, "bfloat16")
        device.kernels.random_weights(
            rows, span.start * inner, length * inner, self.seed, self.mean, self.deviation
        )


class WeightSource(Protocol):
    """Weights by their published Hugging Face names, with matrices as [outputs, inputs]."""

    def has(self, name: str) -> bool: ...

    def weight(self, name: str) -> LazyWeight: ...

    def digest(self) -> str:
        """Equal only for equal weights."""
