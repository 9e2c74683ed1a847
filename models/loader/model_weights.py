"""The weights that one rank holds: filling them again, and copying them aside."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass

from tandem.models.loader.load_queue import LoadQueue
from tandem.models.loader.swappable_source import SwappableSource
from tandem.models.loader.weight_source import WeightSource
from tandem.models.quantization.importance import ColumnSquares
from tandem.ops.device import Device, Memory
from tandem.ops.tensor import Tensor, size_in_bytes

_ALIGNMENT = 256  # bytes


@dataclass(frozen=True)
class ModelWeights:
    queue: LoadQueue  # which has filled them
    sources: Sequence[SwappableSource]  # the model's, and then any draft head's
    measured: Sequence[ColumnSquares]  # what rounding has found out about them

    @property
    def tensors(self) -> list[Tensor]:
        return self.queue.tensors

    def check(self, sources: Sequence[WeightSource]) -> None:
        for own, other in zip(self.sources, sources, strict=True):
            own.check(other)

    def refill(self, sources: Sequence[WeightSource]) -> None:
        """After an error they hold a mixture."""
        for squares in self.measured:
            squares.forget()
        with ExitStack() as swaps:
            for own, other in zip(self.sources, sources, strict=True):
                swaps.enter_context(own.swapped(other))
            self.queue.run_again()


class WeightCopy:
    """Room for a copy of the tensors: in `spare` memory while that lasts, and then on the host."""

    def __init__(
        self,
        device: Device,
        tensors: Sequence[Tensor],
        allocate_host: Callable[[int], Memory],
        spare: range = range(0),  # addresses
    ) -> None:
        self._device = device
        self._places: list[tuple[Tensor, int]] = []
        self.spare_bytes = host_bytes = 0  # that it takes of each
        on_host = []
        for tensor in tensors:
            size = -(-size_in_bytes(tensor) // _ALIGNMENT) * _ALIGNMENT
            if self.spare_bytes + size <= len(spare):
                self._places.append((tensor, spare.start + self.spare_bytes))
                self.spare_bytes += size
            else:
                on_host.append((tensor, host_bytes))
                host_bytes += size
        if on_host:
            self._host = allocate_host(host_bytes)
            self._places += [(tensor, self._host.address + at) for tensor, at in on_host]

    def save(self) -> None:
        for tensor, place in self._places:
            self._device.copy_bytes(place, tensor.data_ptr(), size_in_bytes(tensor))
        self._device.synchronize()

    def restore(self) -> None:
        for tensor, place in self._places:
            self._device.copy_bytes(tensor.data_ptr(), place, size_in_bytes(tensor))
        self._device.synchronize()
