"""Checks at start that each matmul gives a row the same bits in any batch, for --deterministic.

With split sums forbidden, cuBLASLt has done so at every batch size, and has matched our own
GEMMs. That is observed and not documented, so a later release or GPU may differ. The matmuls that
end in RoPE or in the residual are not run here; they sum as the plain and the gated ones do.
"""

from tandem.core.errors import TandemError
from tandem.engine.batch_limits import BatchLimits
from tandem.models.layers.layer_loader import LayerLoader
from tandem.models.layers.linear import Linear
from tandem.models.layers.lm_head import ParallelLMHead
from tandem.ops.device import Device
from tandem.ops.tensor import DType, size_in_bytes

_ROWS = 16  # the rows that are compared; with fewer, rounding to bfloat16 could hide a difference


def check_invariance(loader: LayerLoader, lm_head: Linear, limits: BatchLimits) -> None:
    by_kind = {
        (type(linear), *linear.weight.shape, dtype): (linear, dtype)
        for linear, dtype in loader.linears
    }
    for linear, dtype in by_kind.values():
        _check_linear(loader.device, linear, dtype, limits.max_tokens)
    own = lm_head.local_shard() if isinstance(lm_head, ParallelLMHead) else lm_head
    _check_linear(loader.device, own, "float32", limits.max_rows * limits.width)
    check_tower(loader)


def check_tower(loader: LayerLoader) -> None:
    by_kind = {
        (*linear.weight.shape, linear.bias is None, dtype, max_tokens): (linear, dtype, max_tokens)
        for linear, dtype, max_tokens in loader.tower_linears
    }
    for linear, dtype, max_tokens in by_kind.values():
        _check_linear(loader.device, linear, dtype, max_tokens)


def _check_linear(device: Device, linear: Linear, dtype: DType, max_tokens: int) -> None:
    if max_tokens <= _ROWS:
        return
    outputs, inputs = linear.outputs, linear.weight.shape[1]
    x = device.empty([max_tokens, inputs], "bfloat16")
    device.kernels.random_weights(x, 0, inputs, seed=0, mean=0, deviation=1)
    out = device.zeros([max_tokens, outputs], dtype)
    first_rows = device.kernels.view(
        out.data_ptr(), (size_in_bytes(out) // max_tokens * _ROWS // 2,)
    )
    sizes = {*range(24, 257, 8), *(int(33 * 1.3**i) for i in range(30)), max_tokens}
    expected = None
    for tokens in [_ROWS, *sorted(size for size in sizes if size <= max_tokens)]:
        linear(x, out, tokens)
        got = device.download([first_rows])()[0].tobytes()
        if got != (expected := expected or got):
            raise TandemError(
                f"--deterministic cannot hold with this card and cuBLASLt: a {outputs} x {inputs} "
                f"matmul gives other bits for {tokens} tokens than for {_ROWS}"
            )
