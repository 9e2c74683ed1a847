"""A tower's layers, and how they are loaded. They are never quantized."""

from dataclasses import dataclass

import numpy as np

from tandem.models.layers.layer_loader import LayerLoader
from tandem.models.layers.linear import Linear
from tandem.models.loader.weight_source import DerivedWeight
from tandem.models.vision.patches import PatchSpec
from tandem.ops.kernels import Kernels
from tandem.ops.tensor import DType, Tensor
from tandem.ops.tensor_library import Array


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

    def patch_embedding(
        self, name: str, patch: PatchSpec, dtype: DType, colors_last: bool = False
    ) -> Linear:
        """Loads a matrix or a convolution's weight, with its inputs in the order of `patchify`.
        They are stored by color, frame, line and pixel, unless `colors_last`."""
        loader, library, count = (
            self.base,
            self.base.device.library,
            patch.frames * patch.num_values,
        )
        outputs, indices = loader.shape(f"{name}.weight")[0], np.arange(count)
        by_color = indices.reshape(-1, 3).T if colors_last else indices
        by_frame = by_color.reshape(3, patch.frames, -1).swapaxes(0, 1).reshape(patch.frames, -1)
        order = np.full((patch.frames, patch.padded_values), count)
        order[:, : patch.num_values] = by_frame

        def compute() -> Array:
            stored = loader.read_float32(f"{name}.weight").reshape([outputs, -1])
            inputs = library.concat([stored.T, library.zeros([1, outputs], "float32")])
            return library.rows(inputs, order.ravel().tolist()).T

        weight = DerivedWeight(whole=(outputs, order.size), compute=compute)
        return self._derived(weight, loader.optional_weight(f"{name}.bias"), dtype)

    def transposed_linear(self, name: str) -> Linear:
        """From a parameter that is stored as [inputs, outputs]."""
        base = self.base
        weight = DerivedWeight(
            whole=base.shape(name)[::-1], compute=lambda: base.read_float32(name).T
        )
        return self._derived(weight, None, base.device.activations)

    def weight(self, *names: str) -> Tensor:
        """The weights as they are stored, end to end."""
        weight = self.base.optional_weight(*names)
        assert weight is not None
        return weight

    def ones(self, width: int) -> Tensor:
        """The weight of a norm that has none."""
        device = self.base.device
        return device.from_array(device.library.from_numpy(np.ones(width, np.float32)))

    def table(self, name: str, rows: int, width: int) -> Tensor:
        """Several stored tables of embeddings, seen as one."""
        stored, kernels = self.weight(name), self.base.device.kernels
        return kernels.tensor_at(stored.data_ptr(), (rows, width), "bfloat16", stored)

    def norm(self, name: str, eps: float) -> LayerNorm:
        weight, bias = self.weight(f"{name}.weight"), self.weight(f"{name}.bias")
        return LayerNorm(self.base.device.kernels, weight, bias, eps)

    def _derived(self, weight: DerivedWeight, bias: Tensor | None, dtype: DType) -> Linear:
        return self._record(Linear(self.base.device.kernels, self.base.matrix(weight), bias), dtype)

    def _record(self, linear: Linear, dtype: DType) -> Linear:
        self.base.tower_linears.append((linear, dtype, self.max_rows))
        return linear


def weight_and_bias_shapes(name: str, outputs: int, *inputs: int) -> dict[str, tuple[int, ...]]:
    """The shapes of a linear layer, or without inputs, of a LayerNorm."""
    return {f"{name}.weight": (outputs, *inputs), f"{name}.bias": (outputs,)}
