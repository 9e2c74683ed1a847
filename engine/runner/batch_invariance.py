"""The one thing that --deterministic takes from a library without a promise, checked at start.

With split sums forbidden, cuBLASLt has given a row the same bits at every batch size, and the same
as our kernel for few tokens. Nothing says that the next release or card will.
"""

from tandem.core.errors import TandemError
from tandem.engine.batch_limits import BatchLimits
from tandem.models.layers.layer_loader import LayerLoader
from tandem.models.layers.linear import Linear
from tandem.models.layers.lm_head import ParallelLMHead
from tandem.ops.device import Device
from tandem.ops.tensor import DType, size_in_bytes

_ROWS = 16  # compared; with fewer, rounding to bfloat16 could hide a difference


def check_invariance(load: LayerLoader, lm_head: Linear, limits: BatchLimits) -> None:
    by_kind = {(*linear.weight.shape, dtype): (linear, dtype) for linear, dtype in load.linears}
    for linear, dtype in by_kind.values():
        _check(load.device, linear, dtype, limits.max_tokens)
    own = lm_head.local_shard() if isinstance(lm_head, ParallelLMHead) else lm_head
    _check(load.device, own, "float32", limits.max_rows * limits.width)
    check_tower(load)


def check_tower(load: LayerLoader) -> None:
    by_kind = {
        (*made[0].weight.shape, made[0].bias is None, *made[1:]): made
        for made in load.tower_linears
    }
    for linear, dtype, most in by_kind.values():
        _check(load.device, linear, dtype, most)


def _check(device: Device, linear: Linear, dtype: DType, most: int) -> None:
    if most <= _ROWS:
        return
    outputs, inputs = linear.weight.shape
    x = device.empty([most, inputs], "bfloat16")
    device.kernels.random_weights(x, 0, inputs, seed=0, mean=0, deviation=1)
    out = device.zeros([most, outputs], dtype)
    top = device.kernels.view(out.data_ptr(), (size_in_bytes(out) // most * _ROWS // 2,))
    sizes = {*range(24, 257, 8), *(int(33 * 1.3**i) for i in range(30)), most}
    expected = None
    for tokens in [_ROWS, *sorted(size for size in sizes if size <= most)]:
        linear(x, out, tokens)
        got = device.download([top])()[0].tobytes()
        if got != (expected := expected or got):
            raise TandemError(
                f"--deterministic cannot hold with this card and cuBLASLt: a {outputs} x {inputs} "
                f"matmul gives other bits for {tokens} tokens than for {_ROWS}"
            )
