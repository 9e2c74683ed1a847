"""The ops of csrc/collectives.h, in which all the ranks of a tensor-parallel group take part."""

import struct
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

from tandem.ops.call_recorder import CallRecorder
from tandem.ops.tensor import Tensor


@dataclass(frozen=True)
class ProcessGroup:
    """One rank's hold on the others."""

    rank: int
    size: int
    link: int  # the address of shared memory, or an NCCL communicator
    functions: tuple[int, ...] = (0, 0, 0)  # NCCL's all-gather, all-reduce and error string
    owner: object = None  # keeps the link alive

    @cached_property
    def packed(self) -> bytes:
        return struct.pack("qqPPPP", self.rank, self.size, self.link, *self.functions)


AbortGroup = Callable[[], object]  # ends a group's waits with an error; any thread may call it


class CollectiveKernels:
    """A part of `Kernels`. Every rank gets the same bits."""

    _c: CallRecorder
    _workspace: tuple[Tensor, bool]
    group: ProcessGroup | None = None  # from Device.join

    def all_reduce(self, x: Tensor, tokens: int) -> None:
        """x = the sum of all ranks' x; from the first to the last, if it must be deterministic."""
        if self.group:
            self._c.all_reduce(self.group.packed, x, tokens, *self._workspace)

    def all_gather(self, part: Tensor, out: Tensor, rows: int) -> None:
        """out = all ranks' parts side by side, the last moved left until they fit. In float32."""
        assert self.group
        self._c.all_gather(self.group.packed, part, out, rows, *self._workspace)

    def barrier(self) -> None:
        """What comes after this, comes after all that any rank did before it."""
        if self.group:
            self._c.barrier(self.group.packed, *self._workspace)
