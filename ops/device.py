"""Memory and execution on a back end, and the CPU's version of it."""

import ctypes
import math
import mmap
import platform
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import psutil
from numpy.typing import NDArray

from tandem.core.config import DeviceName
from tandem.core.errors import TandemError
from tandem.ops.build import Target, load
from tandem.ops.collectives import AbortGroup, ProcessGroup
from tandem.ops.driver import GpuInfo
from tandem.ops.gloo import GlooGroup
from tandem.ops.kernels import Kernels
from tandem.ops.rendezvous import RendezvousServer, share_through_first
from tandem.ops.shared_file import SharedFile, map_shared_file
from tandem.ops.tensor import ITEM_BYTES, DType, Tensor, convert, from_dlpack, size_in_bytes
from tandem.ops.tensor_library import Array, TensorLibrary

HostArray = NDArray[Any]

GPU_WORKSPACE_BYTES = 64 << 20
_ARENA_BYTES = 256 << 20


class NotEnoughMemory(TandemError):
    """Too little of the device's memory is free. A load may succeed once others give some back."""


@dataclass(frozen=True)
class Memory:
    """Raw memory, which lives as long as this object."""

    address: int
    owner: object = None


class Device(ABC):
    """Work runs in the order in which a thread asks for it, but maybe after the call returns."""

    name: DeviceName
    activations: DType  # also the KV cache's type
    asynchronous: bool
    ridge_tokens: int  # about this many tokens' arithmetic takes as long as reading the weights
    tile_tokens: int  # the matmuls run well on multiples of this many
    attention_rows = 1  # pairs of a query token and a head that keep the whole device busy
    gpu: GpuInfo | None = None
    load_threads = 0  # how many may fill weights while another thread builds the model
    may_sleep = False  # set it before any allocation that `release` is to free

    def __init__(
        self, library: TensorLibrary, target: Target, workspace_bytes: int, deterministic: bool
    ) -> None:
        self.library = library
        self._module = load(target)
        # Devices with the same variant compute the same bits, whatever compiled their kernels.
        machine = platform.machine() if self.name == "cpu" else self.name
        self.variant = f"{machine}-{self._module.instruction_set()}"
        self.variant += "-deterministic" * deterministic
        self._workspace_bytes = workspace_bytes
        self.kernels = Kernels(self._module, self.new_workspace(), deterministic)

    def new_workspace(self) -> Tensor:
        """Scratch memory for the ops of one stream."""
        return self.zeros([self._workspace_bytes], "uint8")

    @property
    def description(self) -> str:
        """The device, the GPU if there is one, and the tensor library."""
        return f"{self.name}, {self.library.name}"

    def empty(self, shape: Sequence[int], dtype: DType) -> Tensor:
        return self._tensor_in(self.allocate, shape, dtype)

    def empty_weight(self, shape: Sequence[int], dtype: DType) -> Tensor:
        """One that `release` can free."""
        return self._tensor_in(self.allocate_releasable, shape, dtype)

    def _tensor_in(
        self, allocate: Callable[[int], Memory], shape: Sequence[int], dtype: DType
    ) -> Tensor:
        memory = allocate(max(math.prod(shape) * ITEM_BYTES[dtype], 1))
        return self._module.tensor_at(memory.address, tuple(shape), dtype, memory)

    @abstractmethod
    def zeros(self, shape: Sequence[int], dtype: DType) -> Tensor:
        """A zeroed tensor, which any thread may use at once."""

    def from_array(self, array: Array, dtype: DType = "bfloat16") -> Tensor:
        """A copy of the library's tensor."""
        self.copy_array(self.library.cast(array, dtype), tensor := self.empty(array.shape, dtype))
        return tensor

    def copy_array(self, array: Array, target: Tensor) -> None:
        """Copies a contiguous tensor of the library, and waits. Any thread may call it."""
        source = from_dlpack(array)
        if (source.shape, source.dtype) != (target.shape, target.dtype):
            raise ValueError(f"{source.dtype} {source.shape} is not {target.dtype} {target.shape}")
        self.copy_now(target.data_ptr(), source.data_ptr(), size_in_bytes(source))

    def fetch(self, tensor: Tensor) -> HostArray:
        """A tensor's bytes. Unlike `download` it waits, and holds no pinned memory afterwards."""
        data = np.empty(size_in_bytes(tensor), np.uint8)
        self.copy_now(data.ctypes.data, tensor.data_ptr(), len(data))
        return data

    @abstractmethod
    def copy_bytes(self, target: int, source: int, size: int) -> None:
        """Between any addresses of the host and the device."""

    def copy_now(self, target: int, source: int, size: int) -> None:
        self.copy_bytes(target, source, size)
        self.synchronize()

    @abstractmethod
    def clear(self, address: int, size: int) -> None:
        """Writes zeros."""

    def put(self, ids: NDArray[np.int32]) -> Tensor:
        """A new int32 tensor with these values."""
        tensor = self.zeros(ids.shape, "int32")
        self.write(tensor, ids)
        return tensor

    def write(self, tensor: Tensor, values: HostArray, offset: int = 0) -> None:
        """Copies the bytes of `values` to a tensor, `offset` bytes into it."""
        if not 0 <= offset <= size_in_bytes(tensor) - values.nbytes:
            raise ValueError(f"{values.nbytes} bytes at {offset} do not fit into {tensor.shape}")
        self._upload(tensor.data_ptr() + offset, np.ascontiguousarray(values))

    @abstractmethod
    def _upload(self, address: int, values: HostArray) -> None: ...

    @abstractmethod
    def download(self, tensors: Sequence[Tensor]) -> Callable[[], list[HostArray]]:
        """Snapshots the tensors' bytes after the work so far. The result waits for them."""

    def matrix(self, plain: Tensor) -> Tensor:
        """A bfloat16 weight of [outputs, inputs], laid out for `matmul` and `embed`."""
        return plain

    def empty_matrix(self, shape: Sequence[int]) -> Tensor:
        """Room for such a weight."""
        return self.empty_weight(shape, "bfloat16")

    def fill_matrix(
        self, matrix: Tensor, shape: Sequence[int], fill: Callable[[Tensor], None]
    ) -> None:
        """`fill` writes the plain values into the tensor that it is given."""
        fill(matrix)

    def allocate_weights(self, count: int, size: int) -> Tensor:
        """[count, size] zero bytes, for `pack_weight`."""
        self.clear((weights := self.empty_weight([count, size], "uint8")).data_ptr(), count * size)
        self.synchronize()
        return weights

    @abstractmethod
    def allocate(self, size: int) -> Memory:
        """Uninitialized bytes."""

    def allocate_releasable(self, size: int) -> Memory:
        """Likewise, for `release`."""
        return self.allocate(size)

    @abstractmethod
    def release(self, address: int, size: int) -> None:
        """Frees a weight's or a pool's memory as far as it can, but keeps its addresses."""

    def reacquire(self, address: int, size: int) -> None:  # noqa: B027
        """Makes released memory usable again. What was freed of it is zeros."""

    def allocate_pinned(self, size: int) -> Memory:
        """Many uninitialized bytes on the host, which `copy_host_blocks` reaches at full speed."""
        return map_pages(size)

    @abstractmethod
    def staging(self, size: int) -> HostArray:
        """Bytes on the host that kernels can reach."""

    @abstractmethod
    def memory(self) -> tuple[int, int]:
        """Free and total bytes."""

    @abstractmethod
    def record(self, work: Callable[[], None]) -> Callable[[], None]:
        """Returns a faster way to repeat `work`, a CUDA graph on a GPU. `work` must do nothing but
        launch kernels."""

    @abstractmethod
    def graph_sizes(self, rows: int) -> list[int]:
        """The decode batches, of at most `rows`, that are worth recording. Ascending."""

    @abstractmethod
    def create_rendezvous(self, hosts: Sequence[str]) -> bytes:
        """A communicator's first rank calls it, and passes the token to the others. `hosts` has the
        address of each rank's node."""

    @abstractmethod
    def join(
        self, token: bytes, rank: int, hosts: Sequence[str]
    ) -> tuple[ProcessGroup, AbortGroup]:
        """Joins a communicator, for the kernels' collectives. All its ranks call it at once, and it
        may wait for them. A device may join several."""

    def bind_thread(self) -> None:  # noqa: B027
        """Lets the calling thread use this device. Until then it would use the first GPU."""

    def fence(self) -> Callable[[], object]:
        """The result waits, on any thread, for the calling thread's work so far. Call it once."""
        return self.download(())

    def synchronize(self) -> None:  # noqa: B027
        """Waits for the calling thread's work."""

    def synchronize_all(self) -> None:  # noqa: B027
        """Waits for the work of all threads and libraries."""

    def is_busy(self) -> bool:
        """Whether any of the calling thread's work is unfinished."""
        return False

    def exclusive(self) -> AbstractContextManager[object]:
        """Keeps other engines from allocating while this one measures what it uses."""
        return nullcontext()


def host_bytes(address: int, size: int) -> HostArray:
    return np.ctypeslib.as_array(ctypes.cast(address, ctypes.POINTER(ctypes.c_uint8)), (size,))


def map_pages(size: int) -> Memory:
    """Host memory whose pages cost nothing until they are written."""
    mapping = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
    with suppress(OSError):  # a step streams through far more than small pages' TLB covers
        mapping.madvise(mmap.MADV_HUGEPAGE)
    pages = np.frombuffer(mapping, np.uint8)
    return Memory(pages.ctypes.data, pages)


class CpuDevice(Device):
    name = "cpu"
    activations = "float32"
    asynchronous = False
    ridge_tokens = 5
    tile_tokens = 6  # kTileTokens

    def __init__(self, library: TensorLibrary, threads: int) -> None:
        super().__init__(library, Target.cpu(), workspace_bytes=256, deterministic=True)
        self._module.set_threads(threads)
        self._arenas: list[Memory] = []  # the matrices lie end to end in these
        self._spare = range(0)  # free addresses in the last arena
        self._shared_files: list[SharedFile] = []  # kept open for ranks that join later
        self._rendezvous: dict[bytes, RendezvousServer] = {}  # by token, until this rank joins

    def zeros(self, shape: Sequence[int], dtype: DType) -> Tensor:
        return from_dlpack(self.library.zeros(shape, dtype))

    def copy_bytes(self, target: int, source: int, size: int) -> None:
        ctypes.memmove(target, source, size)

    def clear(self, address: int, size: int) -> None:
        ctypes.memset(address, 0, size)

    def _upload(self, address: int, values: HostArray) -> None:
        ctypes.memmove(address, values.ctypes.data, values.nbytes)

    def download(self, tensors: Sequence[Tensor]) -> Callable[[], list[HostArray]]:
        copies = [host_bytes(t.data_ptr(), size_in_bytes(t)).copy() for t in tensors]
        return lambda: copies

    def matrix(self, plain: Tensor) -> Tensor:
        self._module.repack(plain, repacked := self.empty_matrix(plain.shape))
        return repacked

    def empty_matrix(self, shape: Sequence[int]) -> Tensor:
        padded = (self._module.padded_rows(shape[0]), shape[1])
        return self.kernels.tensor_at(self._reserve(2 * math.prod(padded)), padded, "bfloat16")

    def fill_matrix(
        self, matrix: Tensor, shape: Sequence[int], fill: Callable[[Tensor], None]
    ) -> None:
        fill(plain := self.empty(shape, "bfloat16"))
        self._module.repack(plain, matrix)

    def allocate_weights(self, count: int, size: int) -> Tensor:
        return self._module.view_bytes(self._reserve(count * size), (count, size))

    def _reserve(self, size: int) -> int:
        if size > len(self._spare):
            self._arenas.append(arena := self.allocate(arena_size := max(size, _ARENA_BYTES)))
            self._spare = range(arena.address, arena.address + arena_size)
        address, self._spare = self._spare.start, self._spare[size:]
        return address

    def allocate(self, size: int) -> Memory:
        return map_pages(size)

    def release(self, address: int, size: int) -> None:
        first = address + -address % mmap.PAGESIZE
        if (length := (address + size - first) // mmap.PAGESIZE * mmap.PAGESIZE) > 0:
            pages = ctypes.c_void_p(first), ctypes.c_size_t(length)
            ctypes.CDLL(None).madvise(*pages, mmap.MADV_DONTNEED)

    def staging(self, size: int) -> HostArray:
        return np.empty(size, np.uint8)

    def memory(self) -> tuple[int, int]:
        state = psutil.virtual_memory()
        return state.available, state.total

    def record(self, work: Callable[[], None]) -> Callable[[], None]:
        """The replay is one call without the GIL, so other threads do not hold up a step."""
        return partial(self._module.replay, convert(self.kernels.record_calls(work)))

    def graph_sizes(self, rows: int) -> list[int]:
        """Every size up to 4, since padding costs a CPU as much as real rows do."""
        return list(range(1, min(rows, 4) + 1))

    def create_rendezvous(self, hosts: Sequence[str]) -> bytes:
        """Ranks on one node share memory, and those on several use Gloo."""
        if len(set(hosts)) == 1:
            self._shared_files.append(file := SharedFile(self._module.shared_bytes(len(hosts))))
            return file.token
        server = RendezvousServer(hosts)
        self._rendezvous[server.token] = server
        return server.token

    def join(
        self, token: bytes, rank: int, hosts: Sequence[str]
    ) -> tuple[ProcessGroup, AbortGroup]:
        if len(set(hosts)) > 1:
            return self._join_nodes(token, rank, hosts)
        shared = map_shared_file(token)
        group = ProcessGroup(rank, len(hosts), shared.ctypes.data, owner=shared)
        return group, partial(self._abort, group)

    def _join_nodes(
        self, token: bytes, rank: int, hosts: Sequence[str]
    ) -> tuple[ProcessGroup, AbortGroup]:
        if rank:
            gloo = GlooGroup(rank, hosts, partial(share_through_first, token, rank, hosts))
        else:
            gloo = GlooGroup(rank, hosts, self._rendezvous.pop(token).share)
        buffers = map_pages(self._module.shared_bytes(len(hosts)))
        functions = (gloo.all_gather_address, *ProcessGroup.functions[1:])
        group = ProcessGroup(rank, len(hosts), buffers.address, functions, owner=(gloo, buffers))

        def abort() -> None:
            self._abort(group)
            gloo.abort()

        return group, abort

    def _abort(self, group: ProcessGroup) -> None:
        self._module.abort_group(group.as_bytes)
