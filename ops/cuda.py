"""The CUDA back end's memory, copies and graphs.

All work goes to the calling thread's own stream, or for a while to its side stream. So the thread
that moves KV blocks runs beside the one that steps, and nobody passes streams around.
"""

import gc
import mmap
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import numpy as np
from cuda.bindings import runtime

from tandem.core.errors import format_gib
from tandem.ops.build import Target, host_lock
from tandem.ops.collectives import AbortGroup, ProcessGroup
from tandem.ops.device import (
    GPU_WORKSPACE_BYTES,
    Device,
    HostArray,
    Memory,
    NotEnoughMemory,
    host_bytes,
    map_pages,
)
from tandem.ops.driver import Driver, GpuInfo
from tandem.ops.nccl import Nccl
from tandem.ops.tensor import DType, Tensor, size_in_bytes
from tandem.ops.tensor_library import TensorLibrary
from tandem.ops.virtual_memory import OutOfMemory, VirtualMemory, is_supported, require_context

_STREAM = runtime.cudaStream_t(runtime.cudaStreamPerThread)
_ANY_DIRECTION = runtime.cudaMemcpyKind.cudaMemcpyDefault
_RING_BYTES = 32 << 20
_MAX_LOAD_THREADS = 8
_FAULT_THREADS = 16
_CONTEXT_BYTES = 512 << 20  # roughly what a CUDA context takes
_PREFILL_ROWS = 128  # kPrefillRows, which one SM takes at a time
_MIN_RELEASED_BYTES = 1 << 20  # smaller allocations share their pages
_HANDLE_BYTES = 64  # CUDA_IPC_HANDLE_SIZE; only some versions of cuda-bindings expose the field


def _check(result: tuple[Any, ...]) -> Any:
    """Returns a runtime call's values, or raises for its status."""
    error, *values = result
    if error != runtime.cudaError_t.cudaSuccess:
        runtime.cudaGetLastError()  # or a later launch would report it again
        raise RuntimeError(f"CUDA: {error.name}")
    return values[0] if len(values) == 1 else values


def _check_allocation(result: tuple[Any, ...], size: int, gpu: GpuInfo) -> Any:
    """Like `_check`, for a call that allocates `size` bytes on the GPU."""
    if result[0] != runtime.cudaError_t.cudaErrorMemoryAllocation:
        return _check(result)
    runtime.cudaGetLastError()
    raise _out_of_memory(size, gpu)


def _out_of_memory(size: int, gpu: GpuInfo) -> NotEnoughMemory:
    free, total = format_gib(Driver().free_bytes(gpu)), format_gib(gpu.total_bytes)
    return NotEnoughMemory(
        f"the {gpu.name} has {free} of its {total} free, too little for the next "
        f"{size >> 20:,} MiB; stop other programs that nvidia-smi shows, use fewer actors, "
        "--quantization or a lower --max-num-batched-tokens, or use --device cpu"
    )


class CudaDevice(Device):
    name = "cuda"
    activations = "bfloat16"
    asynchronous = True
    ridge_tokens = 250
    tile_tokens = 64

    def __init__(
        self, library: TensorLibrary, threads: int, deterministic: bool, ordinal: int
    ) -> None:
        """With `ordinal` 0, a caller that has made another GPU current stays on that one."""
        self.gpu: GpuInfo = Driver().gpus()[ordinal] if ordinal else Driver().current_gpu()
        self.load_threads = min(threads, _MAX_LOAD_THREADS)
        _check_allocation(runtime.cudaSetDevice(self.gpu.ordinal), _CONTEXT_BYTES, self.gpu)
        target = Target.cuda(self.gpu.capability)
        super().__init__(library, target, GPU_WORKSPACE_BYTES, deterministic)
        sm_count = runtime.cudaDeviceAttr.cudaDevAttrMultiProcessorCount
        sms = _check(runtime.cudaDeviceGetAttribute(sm_count, self.gpu.ordinal))
        self.attention_rows = sms * _PREFILL_ROWS
        # Copies are asynchronous only through pinned memory.
        self._ring = self.staging(_RING_BYTES)  # a ring buffer for uploads
        self._ring_used = 0
        self._idle_buffers: defaultdict[int, list[HostArray]] = defaultdict(list)  # pinned, by size
        self._releasable = weakref.WeakValueDictionary[int, VirtualMemory]()  # by address

    @property
    def description(self) -> str:
        return f"{self.name}, {self.gpu.name}, {self.library.name}"

    def zeros(self, shape: Sequence[int], dtype: DType) -> Tensor:
        tensor = self.empty(shape, dtype)
        self.clear(tensor.data_ptr(), size_in_bytes(tensor))
        self.synchronize()
        return tensor

    def copy_bytes(self, target: int, source: int, size: int) -> None:
        _copy(target, source, size)

    def clear(self, address: int, size: int) -> None:
        _check(runtime.cudaMemsetAsync(address, 0, size, _STREAM))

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
        buffers = []
        for tensor in tensors:
            size = size_in_bytes(tensor)
            idle = self._idle_buffers[size]
            buffers.append(idle.pop() if idle else self.staging(size))
            _copy(buffers[-1].ctypes.data, tensor.data_ptr(), size)
        event = _check(runtime.cudaEventCreateWithFlags(runtime.cudaEventDisableTiming))
        _check(runtime.cudaEventRecord(event, _STREAM))

        def wait() -> list[HostArray]:
            _check(runtime.cudaEventSynchronize(event))
            _check(runtime.cudaEventDestroy(event))
            for buffer in buffers:
                self._idle_buffers[len(buffer)].append(buffer)
            return [buffer.copy() for buffer in buffers]

        return wait

    def allocate(self, size: int) -> Memory:
        memory = Memory(_check_allocation(runtime.cudaMalloc(size), size, self.gpu))
        weakref.finalize(memory, _free, self.gpu.ordinal, memory.address).atexit = False
        return memory

    def allocate_releasable(self, size: int) -> Memory:
        if not (self.may_sleep and size > _MIN_RELEASED_BYTES and is_supported(self.gpu.ordinal)):
            return self.allocate(size)
        self._map(memory := VirtualMemory(self.gpu.ordinal, size))
        self._releasable[memory.address] = memory
        return Memory(memory.address, memory)

    def release(self, address: int, size: int) -> None:
        if memory := self._releasable.get(address):
            memory.unmap()

    def reacquire(self, address: int, size: int) -> None:
        if memory := self._releasable.get(address):
            self._map(memory)
            self.clear(address, size)

    def _map(self, memory: VirtualMemory) -> None:
        try:
            memory.map()
        except OutOfMemory:
            raise _out_of_memory(memory.size, self.gpu) from None

    def allocate_pinned(self, size: int) -> Memory:
        """CUDA would fault the pages in on one thread, which takes several times as long."""
        pages = map_pages(size)
        parts = np.array_split(host_bytes(pages.address, size)[:: mmap.PAGESIZE], _FAULT_THREADS)
        with ThreadPoolExecutor(_FAULT_THREADS) as threads:
            list(threads.map(lambda part: part.fill(0), parts))
        try:
            _check(runtime.cudaHostRegister(pages.address, size, runtime.cudaHostRegisterDefault))
        except RuntimeError as error:
            raise NotEnoughMemory(
                f"{format_gib(size)} of host memory could not be pinned ({error}); free some, or "
                "lower --kv-offloading-size, where 0 turns the host tier off"
            ) from None
        memory = Memory(pages.address, pages)
        weakref.finalize(memory, _unpin, self.gpu.ordinal, pages).atexit = False
        return memory

    def staging(self, size: int) -> HostArray:
        address = _check(runtime.cudaMallocHost(size))
        array = host_bytes(address, size)
        weakref.finalize(array, runtime.cudaFreeHost, address)
        return array

    def memory(self) -> tuple[int, int]:
        free, total = _check(runtime.cudaMemGetInfo())
        return free, total

    def record(self, work: Callable[[], None]) -> Callable[[], None]:
        work()  # kernels and cuBLASLt set themselves up on first use, which a capture forbids
        mode = runtime.cudaStreamCaptureMode.cudaStreamCaptureModeThreadLocal
        with _gc_disabled():
            _check(runtime.cudaStreamBeginCapture(_STREAM, mode))
            try:
                work()
            finally:
                graph = _check(runtime.cudaStreamEndCapture(_STREAM))
        executable = _check(runtime.cudaGraphInstantiate(graph, 0))
        _check(runtime.cudaGraphDestroy(graph))
        _check(runtime.cudaGraphUpload(executable, _STREAM))

        def replay() -> None:
            _check(runtime.cudaGraphLaunch(executable, _STREAM))

        weakref.finalize(replay, runtime.cudaGraphExecDestroy, executable)
        return replay

    def graph_sizes(self, rows: int) -> list[int]:
        sizes = [1, 2, 4, *range(8, 256, 8), *range(256, rows, 32)]
        return [size for size in sizes if size < rows] + [rows]

    def create_rendezvous(self, hosts: Sequence[str]) -> bytes:
        return Nccl(hosts[0]).unique_id()

    def join(
        self, token: bytes, rank: int, hosts: Sequence[str]
    ) -> tuple[ProcessGroup, AbortGroup]:
        return Nccl(hosts[rank]).join(token, rank, len(hosts))

    def bind_thread(self) -> None:
        _check(runtime.cudaSetDevice(self.gpu.ordinal))

    def synchronize(self) -> None:
        _check(runtime.cudaStreamSynchronize(_STREAM))

    def synchronize_all(self) -> None:
        _check(runtime.cudaDeviceSynchronize())

    def is_busy(self) -> bool:
        return runtime.cudaStreamQuery(_STREAM)[0] == runtime.cudaError_t.cudaErrorNotReady

    def exclusive(self) -> AbstractContextManager[object]:
        if self.kernels.group or self.kernels.data_group:  # a rank has its GPU to itself
            return nullcontext()
        return host_lock(f"card-{gpu_uuid()}")


def gpu_uuid() -> str:
    """Identifies the thread's current GPU. Ray renumbers GPUs, so only the UUID says whether two
    actors share one."""
    properties = _check(runtime.cudaGetDeviceProperties(_check(runtime.cudaGetDevice())))
    return bytes(properties.uuid.bytes).hex()


def _free(ordinal: int, address: int) -> None:
    require_context(ordinal)
    runtime.cudaFree(address)


def _unpin(ordinal: int, pages: Memory) -> None:
    require_context(ordinal)
    runtime.cudaHostUnregister(pages.address)


@contextmanager
def _gc_disabled() -> Iterator[None]:
    """Freeing an earlier engine's memory would break a capture."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def _copy(target: int, source: int, size: int) -> None:
    _check(runtime.cudaMemcpyAsync(target, source, size, _ANY_DIRECTION, _STREAM))


def share(memory: Memory) -> bytes:
    """A handle by which another process on this host can open memory from `allocate`."""
    if isinstance(memory.owner, VirtualMemory):
        return memory.owner.share()
    handle = _check(runtime.cudaIpcGetMemHandle(memory.address))
    return host_bytes(handle.getPtr(), _HANDLE_BYTES).tobytes()


def open_shared(shared: bytes) -> Memory:
    """Opens a handle from `share`, for as long as the result lives. Raises RuntimeError if this GPU
    cannot reach the memory."""
    if len(shared) != _HANDLE_BYTES:
        mapped = VirtualMemory.open_shared(_check(runtime.cudaGetDevice()), shared)
        return Memory(mapped.address, mapped)
    handle = runtime.cudaIpcMemHandle_t()
    host_bytes(handle.getPtr(), _HANDLE_BYTES)[:] = np.frombuffer(shared, np.uint8)
    flags = runtime.cudaIpcMemLazyEnablePeerAccess
    memory = Memory(_check(runtime.cudaIpcOpenMemHandle(handle, flags)))
    weakref.finalize(memory, runtime.cudaIpcCloseMemHandle, memory.address)
    return memory
