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
    """Makes layers for at most `rows` rows, and lists them for the check of --deterministic."""

    load: LayerLoader
    rows: int

    def under(self, prefix: str) -> "TowerLoader":
        return TowerLoader(self.load.under(prefix), self.rows)

    def linear(self, *names: str) -> Linear:
        return self._noted(self.load.exact(*names), self.load.device.activations)

    def of_patches(self, name: str, inputs: int, dtype: DType) -> Linear:
        """From a matrix or a convolution's weight, with zeros up to so many inputs."""
        load, device, library = self.load, self.load.device, self.load.device.library
        stored = library.cast(load.read(f"{name}.weight"), "float32")
        outputs = stored.shape[0]
        turned = stored.reshape([outputs, -1]).T
        if lack := inputs - turned.shape[0]:
            turned = library.concat([turned, library.zeros([lack, outputs], "float32")])
        weight = device.matrix(device.from_array(turned.T))
        linear = Linear(device.kernels, weight, load.optional(f"{name}.bias"))
        return self._noted(linear, dtype)

    def norm(self, name: str, eps: float) -> LayerNorm:
        weight, bias = (self.load.optional(f"{name}.{part}") for part in ("weight", "bias"))
        assert weight is not None and bias is not None
        return LayerNorm(self.load.device.kernels, weight, bias, eps)

    def _noted(self, linear: Linear, dtype: DType) -> Linear:
        self.load.tower_linears.append((linear, dtype, self.rows))
        return linear


def biased(name: str, outputs: int, *inputs: int) -> dict[str, tuple[int, ...]]:
    """The shapes of a linear layer, or without inputs, of a LayerNorm."""
    return {f"{name}.weight": (outputs, *inputs), f"{name}.bias": (outputs,)}
