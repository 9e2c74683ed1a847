"""A tower's layers, and how they are loaded. They are never quantized."""

from dataclasses import dataclass

from tandem.models.layers.layer_loader import LayerLoader
from tandem.models.layers.linear import Linear
from tandem.ops.kernels import Kernels
from tandem.ops.tensor import DType, Tensor


@dataclass(frozen=True)
class LayerNorm:
    kernels: Kernels
    weight: Tensor  # [width]
    bias: Tensor  # [width]
    eps: float

    def __call__(
        self, residual: Tensor | None, delta: Tensor | None, out: Tensor, rows: int
    ) -> None:
        self.kernels.layer_norm(residual, delta, self.weight, self.bias, self.eps, out, rows)


@dataclass(frozen=True)
class TowerLoader:
    """Builds layers for at most `max_rows` rows, and lists them for --deterministic's check."""

    base: LayerLoader
    max_rows: int

    def scoped(self, prefix: str) -> "TowerLoader":
        return TowerLoader(self.base.scoped(prefix), self.max_rows)

    def linear(self, *names: str) -> Linear:
        return self._record(self.base.unquantized_linear(*names), self.base.device.activations)

    def patch_embedding(self, name: str, inputs: int, dtype: DType) -> Linear:
        """Loads a matrix or a convolution's weight, padded with zeros to `inputs` columns."""
        loader, device, library = self.base, self.base.device, self.base.device.library
        stored = library.cast(loader.read(f"{name}.weight"), "float32")
        outputs = stored.shape[0]
        transposed = stored.reshape([outputs, -1]).T
        if padding := inputs - transposed.shape[0]:
            transposed = library.concat([transposed, library.zeros([padding, outputs], "float32")])
        weight = device.matrix(device.from_array(transposed.T))
        linear = Linear(device.kernels, weight, loader.optional_weight(f"{name}.bias"))
        return self._record(linear, dtype)

    def norm(self, name: str, eps: float) -> LayerNorm:
        weight, bias = (self.base.optional_weight(f"{name}.{part}") for part in ("weight", "bias"))
        assert weight is not None and bias is not None
        return LayerNorm(self.base.device.kernels, weight, bias, eps)

    def _record(self, linear: Linear, dtype: DType) -> Linear:
        self.base.tower_linears.append((linear, dtype, self.max_rows))
        return linear


def weight_and_bias_shapes(name: str, outputs: int, *inputs: int) -> dict[str, tuple[int, ...]]:
    """The shapes of a linear layer, or without inputs, of a LayerNorm."""
    return {f"{name}.weight": (outputs, *inputs), f"{name}.bias": (outputs,)}
