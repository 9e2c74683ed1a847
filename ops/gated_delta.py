"""The ops of csrc/gated_delta.h."""

from tandem.ops.call_recorder import CallRecorder
from tandem.ops.tensor import Tensor


class GatedDeltaKernels:
    """The gated delta rule's ops of `Kernels`."""

    _c: CallRecorder
    _workspace: tuple[Tensor, bool]
