"""The CUDA back end's memory, copies and graphs, on the first visible card.

All work goes to the calling thread's own stream, here and in csrc/cuda. So the thread that moves
KV blocks runs beside the one that steps, and nobody passes streams around.
"""

import uuid
import weakref
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np
from cuda.bindings import runtime
from filelock import FileLock

from tandem.ops.build import Target, cache_folder
from tandem.ops.collectives import Abandon
from tandem.ops.device import Device, HostArray, Meeting, Memory, host_bytes
from tandem.ops.libraries import Array, Library
from tandem.ops.nccl import Nccl
from tandem.ops.tensor import Tensor, size_in_bytes

_STREAM = runtime.cudaStream_t(runtime.cudaStreamPerThread)
_ANY_DIRECTION = runtime.cudaMemcpyKind.cudaMemcpyDefault
_RING_BYTES = 32 << 20
_HANDLE_BYTES = 64  # CUDA_IPC_HANDLE_SIZE; only some versions of cuda-bindings expose the field


def _call(result: tuple[Any, ...]) -> Any:
    error, *values = result
    if error != runtime.cudaError_t.cudaSuccess:
        runtime.cudaGetLastError()  # or a later launch would report it again
        raise RuntimeError(f"CUDA: {error.name}")
    return values[0] if len(values) == 1 else values


def capability() -> tuple[int, int]:
    properties = _call(runtime.cudaGetDeviceProperties(0))
    return properties.major, properties.minor


def card(number: int = 0) -> str:
    """Ray renumbers cards, so only the UUID says whether two actors share one."""
    return bytes(_call(runtime.cudaGetDeviceProperties(number)).uuid.bytes).hex()


def visible_cards() -> list[str]:
    """As CUDA_VISIBLE_DEVICES takes them."""
    return [f"GPU-{uuid.UUID(card(n))}" for n in range(_call(runtime.cudaGetDeviceCount()))]


class CudaDevice(Device):
    name = "cuda"
    activations = "bfloat16"
    asynchronous = True
    ridge_tokens = 250

    def __init__(self, library: Library, deterministic: bool) -> None:
        super().__init__(library, Target.cuda(capability()), 64 << 20, deterministic)
        # Copies are asynchronous only through pinned memory.
        self._ring = self.staging(_RING_BYTES)  # uploads take turns in it
        self._ring_used = 0
        self._landings: defaultdict[int, list[HostArray]] = defaultdict(list)  # idle, by size

    def _upload(self, address: int, values: HostArray) -> None:
        data = values.reshape(-1).view(np.uint8)
        for first in range(0, len(data), _RING_BYTES):
            part = data[first : first + _RING_BYTES]
            if self._ring_used + len(part) > _RING_BYTES:
                self.synchronize()
                self._ring_used = 0
            pinned = self._ring[self._ring_used : self._ring_used + len(part)]
            self._ring_used += len(part)
            pinned[:] = part
            _copy(address + first, pinned.ctypes.data, len(part))

    def download(self, tensors: Sequence[Tensor]) -> Callable[[], list[HostArray]]:
        landings = []
        for tensor in tensors:
            size = size_in_bytes(tensor)
            idle = self._landings[size]
            landings.append(idle.pop() if idle else self.staging(size))
            _copy(landings[-1].ctypes.data, tensor.data_ptr(), size)
        event = _call(runtime.cudaEventCreateWithFlags(runtime.cudaEventDisableTiming))
        _call(runtime.cudaEventRecord(event, _STREAM))

        def wait() -> list[HostArray]:
            _call(runtime.cudaEventSynchronize(event))
            _call(runtime.cudaEventDestroy(event))
            for landing in landings:
                self._landings[len(landing)].append(landing)
            return [landing.copy() for landing in landings]

        return wait

    def matrix(self, array: Array) -> Tensor:
        return self.wrap(array)

    def allocate(self, size: int) -> Memory:
        memory = Memory(_call(runtime.cudaMalloc(size)))
        weakref.finalize(memory, runtime.cudaFree, memory.address)
        return memory

    def staging(self, size: int) -> HostArray:
        address = _call(runtime.cudaMallocHost(size))
        array = host_bytes(address, size)
        weakref.finalize(array, runtime.cudaFreeHost, address)
        return array

    def memory(self) -> tuple[int, int]:
        self.library.settle()
        free, total = _call(runtime.cudaMemGetInfo())
        return free, total

    def record(self, work: Callable[[], None]) -> Callable[[], None]:
        work()  # kernels and cuBLASLt set themselves up on first use, which a capture forbids
        mode = runtime.cudaStreamCaptureMode.cudaStreamCaptureModeThreadLocal
        _call(runtime.cudaStreamBeginCapture(_STREAM, mode))
        try:
            work()
        finally:
            graph = _call(runtime.cudaStreamEndCapture(_STREAM))
        executable = _call(runtime.cudaGraphInstantiate(graph, 0))
        _call(runtime.cudaGraphDestroy(graph))
        _call(runtime.cudaGraphUpload(executable, _STREAM))

        def replay() -> None:
            _call(runtime.cudaGraphLaunch(executable, _STREAM))

        weakref.finalize(replay, runtime.cudaGraphExecDestroy, executable)
        return replay

    def graph_sizes(self, rows: int) -> list[int]:
        sizes = [1, 2, 4, *range(8, 256, 8), *range(256, rows, 32)]
        return [size for size in sizes if size < rows] + [rows]

    def call_meeting(self, ranks: int) -> Meeting:
        return Meeting(Nccl().unique_id())

    def join(self, meeting: Meeting, rank: int, ranks: int) -> Abandon:
        self.kernels.group, abandon = Nccl().join(meeting.token, rank, ranks)
        return abandon

    def synchronize(self) -> None:
        _call(runtime.cudaStreamSynchronize(_STREAM))

    def is_busy(self) -> bool:
        return runtime.cudaStreamQuery(_STREAM)[0] == runtime.cudaError_t.cudaErrorNotReady

    def exclusive(self) -> AbstractContextManager[object]:
        if self.kernels.group:  # a rank has its card to itself
            return nullcontext()
        return FileLock(cache_folder() / f"card-{card()}.lock")


def _copy(target: int, source: int, size: int) -> None:
    _call(runtime.cudaMemcpyAsync(target, source, size, _ANY_DIRECTION, _STREAM))


def share(memory: Memory) -> bytes:
    """A handle by which another process on this host can open memory from `allocate`."""
    handle = _call(runtime.cudaIpcGetMemHandle(memory.address))
    return host_bytes(handle.getPtr(), _HANDLE_BYTES).tobytes()


def open_shared(shared: bytes) -> Memory:
    """Raises RuntimeError if this card cannot reach it. It stays open while the result lives."""
    handle = runtime.cudaIpcMemHandle_t()
    host_bytes(handle.getPtr(), _HANDLE_BYTES)[:] = np.frombuffer(shared, np.uint8)
    flags = runtime.cudaIpcMemLazyEnablePeerAccess
    memory = Memory(_call(runtime.cudaIpcOpenMemHandle(handle, flags)))
    weakref.finalize(memory, runtime.cudaIpcCloseMemHandle, memory.address)
    return memory
