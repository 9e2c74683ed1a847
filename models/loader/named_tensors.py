"""A trainer's tensors as a weight source: those of any DLPack library, on the host or the GPU."""

import ctypes
import json
import math
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from itertools import pairwise
from pathlib import Path
from typing import Any, cast

import numpy as np
from numpy.lib.stride_tricks import as_strided
from numpy.typing import NDArray

from tandem.core.errors import TandemError, short_repr
from tandem.models.architecture import EMBEDDING, LM_HEAD, Architecture
from tandem.models.loader.checkpoint import Checkpoint, UnreadableWeights
from tandem.models.loader.mapped_weight import MappedWeight
from tandem.models.loader.stored_tensor import NUMPY_TYPES, Span, StoredTensor
from tandem.models.loader.weight_mapping import hf_name
from tandem.models.loader.weight_source import LazyWeight, SavedWeight
from tandem.ops.device import Device
from tandem.ops.kernels import FloatType
from tandem.ops.tensor import Tensor, from_dlpack

NamedTensors = Mapping[str, Any] | Iterable[tuple[str, Any]]

_LOCATION = Path("the given tensors")
_DTYPES = {"bfloat16": "BF16", "float16": "F16", "float32": "F32", "int32": "I32", "int64": "I64"}
_DTYPES |= {"int8": "I8", "uint8": "U8", "float8_e4m3fn": "F8_E4M3", "float8_e8m0fnu": "F8_E8M0"}
_WRAPPERS = re.compile(r"^(module\.|_orig_mod\.)+")  # of DistributedDataParallel and torch.compile
_HOST, _CUDA, _PINNED = 1, 2, 3  # DLDeviceType


@dataclass(frozen=True, slots=True, kw_only=True)
class MemoryTensor(StoredTensor):
    """Contiguous. Its span's offset is its address."""

    owner: object
    copy: Callable[[int, int, int], object]  # to, from, bytes
    is_on_device: bool  # that of the engine

    def read(self, *box: range, is_share: bool = False) -> NDArray[Any]:
        shape = (len(box[0]), *self.shape[1:]) if box else self.shape
        values = np.empty(shape, NUMPY_TYPES[self.dtype])
        skipped = box[0].start * values.strides[0] if box else 0
        self.copy(values.ctypes.data, self.spans[0].offset + skipped, values.nbytes)
        rest = (slice(span.start, span.stop) for span in box[1:])
        return np.ascontiguousarray(values[(slice(None), *rest)]) if box[1:] else values


def list_tensors(named: NamedTensors, device: Device) -> list[MemoryTensor]:
    items: Any = named.items() if isinstance(named, Mapping) else named
    pairs = list(items) if isinstance(items, Iterable) else [items]
    if not all(isinstance(pair, tuple | list) and len(pair) == 2 for pair in pairs):
        raise TandemError("weights must be a path, or tensors with names, as in a state_dict()")
    device.synchronize_all()  # the trainer's last step may still run
    tensors = [_describe(name, tensor, device) for name, tensor in pairs]
    if len(by_name := {hf_name(tensor.name): tensor for tensor in tensors}) < len(tensors):
        repeated = next(t.name for t in tensors if by_name[hf_name(t.name)] is not t)
        raise TandemError(f"{_LOCATION} have {repeated} twice")
    if isinstance(named, Iterator):
        _refuse_shared_memory([each for name, each in by_name.items() if name != LM_HEAD])
    return tensors


def _refuse_shared_memory(tensors: list[MemoryTensor]) -> None:
    """A generator that fills one buffer again and again has written over its earlier tensors."""
    for first, second in pairwise(sorted(tensors, key=lambda tensor: tensor.spans[0].offset)):
        if first.spans[0].offset + first.spans[0].size > second.spans[0].offset:
            raise TandemError(
                f"{first.name} and {second.name} share their memory, but all tensors must hold "
                "their values at once; yield copies"
            )


def save_tensors(tensors: list[MemoryTensor], path: Path) -> None:
    """As safetensors, with one of them on the host at a time."""
    header, end = {}, 0
    for each in tensors:
        offsets = [end, end := end + each.spans[0].size]
        header[each.name] = {"dtype": each.dtype, "shape": each.shape, "data_offsets": offsets}
    text = json.dumps(header).encode()
    with path.open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        for each in tensors:
            file.write(each.read().reshape(-1).view(np.uint8).data)


@dataclass(frozen=True, kw_only=True)
class _DeviceMatrix(SavedWeight):
    """It goes from the trainer's tensor to its place without passing the host."""

    mapped: MappedWeight
    has_non_finite: Tensor

    def copy_to(self, device: Device, target: Tensor) -> None:
        (view,) = self.mapped.share(self.axis, self.indices).parts
        tensor = view.tensor if view.expert is None else view.tensor.entry(view.expert)
        strides = (1, tensor.shape[1]) if view.is_transposed else (tensor.shape[1], 1)
        first = self.indices.start * strides[self.axis]
        first += view.outputs.span.start * strides[0] if view.outputs else 0
        address = tensor.spans[0].offset + first * np.dtype(NUMPY_TYPES[tensor.dtype]).itemsize
        dtype = cast(FloatType, tensor.dtype)
        device.kernels.cast_weight(address, dtype, strides, target, self.has_non_finite)


class TensorCheckpoint(Checkpoint):
    """The tensors may have any of the names and layouts that a checkpoint's may."""

    def __init__(self, tensors: list[MemoryTensor], model: Architecture, device: Device) -> None:
        places = {hf_name(tensor.name): tensor.spans for tensor in tensors}
        if model.config.tie_word_embeddings and places.get(LM_HEAD) == places.get(EMBEDDING):
            tensors = [tensor for tensor in tensors if hf_name(tensor.name) != LM_HEAD]
        layout = (model.skipped_layers, True, model.quantization, model.stored)
        super().__init__(_LOCATION, model.weight_shapes(), "auto", *layout, tensors=[*tensors])
        self._device = device
        self._numbers = {name: n for n, name in enumerate(filter(self._is_plain, self._weights))}
        self._has_non_finite = device.zeros([max(len(self._numbers), 1)], "float32")

    def weight(self, name: str) -> LazyWeight:
        weight = super().weight(name)
        if name not in self._numbers:
            return weight
        assert isinstance(weight, SavedWeight)
        address = self._has_non_finite.data_ptr() + 4 * self._numbers[name]
        flag = self._device.kernels.tensor_at(address, [1], "float32", self._has_non_finite)
        return _DeviceMatrix(**vars(weight), mapped=self._weights[name], has_non_finite=flag)

    def require_finite(self) -> None:
        """Call it once the weights have been copied."""
        flags = self._device.fetch(self._has_non_finite).view(np.float32)
        for name, number in self._numbers.items():
            if flags[number]:
                raise UnreadableWeights(
                    f"{name} has values that are NaN, infinite or too large for bfloat16; its "
                    "training may have diverged"
                )

    def _is_plain(self, name: str) -> bool:
        """Whether it is a matrix on the device whose rows and columns each lie evenly apart."""
        weight = self._weights[name]
        (view, *others), is_matrix = weight.parts, len(weight.whole) == 2
        is_on_device = isinstance(view.tensor, MemoryTensor) and view.tensor.is_on_device
        is_interleaved = view.outputs is not None and view.outputs.groups > 1
        return (
            is_matrix and is_on_device and not (others or is_interleaved or weight.may_be_infinite)
        )


def _describe(name: object, given: Any, device: Device) -> MemoryTensor:
    if not (isinstance(name, str) and hasattr(given, "__dlpack__")):
        raise TandemError(
            f"{short_repr(name)} is a {type(given).__name__}; give names with tensors that have "
            "__dlpack__, as in a state_dict()"
        )
    sharded = f"{name} is sharded or freed; gather it first, as with FSDP's full_tensor()"
    if hasattr(given, "full_tensor"):
        raise TandemError(sharded)
    try:
        tensor = from_dlpack(given.detach() if hasattr(given, "detach") else given)
    except (BufferError, RuntimeError, TypeError, ValueError) as error:
        raise TandemError(f"{name} cannot be shared through DLPack: {error}") from error
    if not (dtype := _DTYPES.get(str(tensor.dtype))):
        raise TandemError(f"{name} is {tensor.dtype}; convert it to bfloat16, float16 or float32")
    kind, ordinal = tensor.__dlpack_device__()
    is_on_host = kind in (_HOST, _PINNED)
    if not (is_on_host or (kind == _CUDA and device.gpu)):
        raise TandemError(
            f"{name} is on a device that this engine does not use; move it to the CPU"
        )
    is_on_device = kind == _CUDA and ordinal == device.gpu.ordinal if device.gpu else is_on_host
    shape, size = tuple(tensor.shape), tensor.numel() * tensor.dtype.itemsize
    # PyTorch exports a view of freed storage with its offset from null as the address.
    if size and (storage := getattr(given, "untyped_storage", None)) and not storage().size():
        raise TandemError(sharded)
    described = MemoryTensor(
        _LOCATION,
        (0, 0),
        _WRAPPERS.sub("", name),
        shape,
        dtype,
        (Span(device.kernels.address_of(tensor), size),),
        owner=tensor,
        copy=ctypes.memmove if is_on_host else device.copy_now,
        is_on_device=is_on_device,
    )
    return described if tensor.is_contiguous() else _gather(described, tensor.strides, device)


def _gather(tensor: MemoryTensor, strides: tuple[int, ...], device: Device) -> MemoryTensor:
    """A contiguous copy on the host."""
    reaches = [(size - 1) * stride for size, stride in zip(tensor.shape, strides, strict=True)]
    before, item = -sum(min(reach, 0) for reach in reaches), np.dtype(NUMPY_TYPES[tensor.dtype])
    extent = np.empty(1 + sum(map(abs, reaches)), item)
    tensor.copy(extent.ctypes.data, tensor.spans[0].offset - before * item.itemsize, extent.nbytes)
    values = as_strided(extent[before:], tensor.shape, [s * item.itemsize for s in strides]).copy()
    span = Span(values.ctypes.data, math.prod(tensor.shape) * item.itemsize)
    return replace(
        tensor, spans=(span,), owner=values, copy=ctypes.memmove, is_on_device=not device.gpu
    )
