"""A weight source whose lazy weights follow it to another checkpoint.

A model's load jobs hold such weights. So running them again fills the same memory with new values.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from tandem.core.errors import TandemError
from tandem.models.architecture import EMBEDDING, LM_HEAD
from tandem.models.loader.part_hashes import PartHashes
from tandem.models.loader.weight_source import LazyWeight, QuantizedWeight, WeightSource
from tandem.models.quantization.host_matrix import HostMatrix, Indices
from tandem.ops.device import Device
from tandem.ops.quant_gemm import SCALE_BLOCK_ROWS
from tandem.ops.tensor import Tensor
from tandem.ops.tensor_library import Array


def misfit_error(difference: str) -> TandemError:
    return TandemError(
        f"{difference}, so these weights need a new start, or a sleep that ends the actors"
    )


@dataclass(frozen=True, kw_only=True)
class _CurrentWeight(LazyWeight):
    find: Callable[[], LazyWeight]

    def read(self, device: Device) -> Array:
        return self._own().read(device)

    def copy_to(self, device: Device, target: Tensor) -> None:
        self._own().copy_to(device, target)

    def _own(self) -> LazyWeight:
        return self.find() if self.span is None else self.find().part(self.axis, self.span)


class SwappableSource:
    def __init__(self, source: WeightSource) -> None:
        self._source = source
        self._formats: dict[str, object] = {}  # of the weights that the model has asked for
        self._orders: dict[str, Indices | None] = {}  # likewise, of its reordered groups

    def has(self, name: str) -> bool:
        return self._source.has(name)

    def stores(self, name: str) -> bool:
        return self._source.stores(name)

    def weight(self, name: str) -> LazyWeight:
        own = _find(self._source, name)
        self._formats.setdefault(name, _format_of(own))
        if not isinstance(own, QuantizedWeight):
            return _CurrentWeight(whole=own.whole, find=lambda: _find(self._source, name))
        groups = partial(self._reordered_groups, name)
        return replace(own, decode_part=partial(self._decode, name), reordered_groups=groups)

    def part_hashes(self) -> PartHashes:
        return self._source.part_hashes()

    def add_part_hashes(self, hashes: PartHashes) -> None:
        self._source.add_part_hashes(hashes)

    def digest(self) -> str:
        return self._source.digest()

    def check(self, other: WeightSource) -> None:
        """For one of the same architecture. Refuses it if the model would be built otherwise."""
        if EMBEDDING in self._formats and LM_HEAD not in self._formats and other.has(LM_HEAD):
            raise misfit_error(f"{LM_HEAD} is no longer the same as the embedding")
        for name, format in self._formats.items():
            if _format_of(weight := _find(other, name)) != format:
                raise misfit_error(f"{name} is stored in another format")
            if name in self._orders and isinstance(weight, QuantizedWeight):
                before, now = self._orders[name], weight.reordered_groups()
                if not np.array_equal(np.asarray(before), np.asarray(now)):
                    raise misfit_error(f"{name} has its inputs in other groups")

    @contextmanager
    def swapped(self, other: WeightSource) -> Iterator[None]:
        """Only for a while, since a source may hold a trainer's tensors."""
        before, self._source = self._source, other
        try:
            yield
        finally:
            self._source = before

    def _quantized(self, name: str) -> QuantizedWeight:
        weight = _find(self._source, name)
        assert isinstance(weight, QuantizedWeight)
        return weight

    def _decode(self, name: str, axis: int, span: range) -> HostMatrix:
        return self._quantized(name).decode_part(axis, span)

    def _reordered_groups(self, name: str) -> Indices | None:
        groups = self._orders[name] = self._quantized(name).reordered_groups()
        return groups


def _find(source: WeightSource, name: str) -> LazyWeight:
    """A tied model's checkpoints may or may not repeat the embedding as the LM head."""
    return source.weight(EMBEDDING if name == LM_HEAD and not source.stores(name) else name)


def _format_of(weight: LazyWeight) -> object:
    if not isinstance(weight, QuantizedWeight):
        return None
    return weight.method, weight.has_scale_blocks(SCALE_BLOCK_ROWS)
