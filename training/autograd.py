"""Automatic differentiation from Paddle or from PyTorch.

Their arrays share enough operators and methods for one model. This file has what they do not share.
"""

from collections.abc import Sequence
from typing import Any, Protocol

import numpy as np

from tandem.ops.backend import Backend
from tandem.ops.device import HostArray
from tandem.ops.tensor_library import Array


class Framework(Protocol):
    def array(self, values: HostArray) -> Array: ...

    def to_numpy(self, array: Array) -> HostArray: ...

    def to_float32_numpy(self, array: Array) -> HostArray:
        """Returns the values on the host, in float32."""

    def variable(self, array: Array) -> Array:
        """The same values with no history, as something that `gradients` can be asked about."""

    def gradients(self, loss: Array, variables: Sequence[Array]) -> list[Array]: ...

    def matmul(self, a: Array, b: Array, transposed: bool = False) -> Array:
        """a @ b, or a @ b.T. All but their last two axes are equal."""

    def softmax(self, x: Array) -> Array: ...

    def silu(self, x: Array) -> Array: ...

    def concat(self, arrays: Sequence[Array]) -> Array:
        """Concatenates along the last axis."""


class Paddle:
    def __init__(self, on_gpu: bool) -> None:
        import paddle

        self._paddle: Any = paddle
        paddle.set_device("gpu:0" if on_gpu else "cpu")
        self._cpu_matmul = None if on_gpu else _numpy_matmul(paddle)

    def array(self, values: HostArray) -> Array:
        return self._paddle.to_tensor(values)

    def to_numpy(self, array: Array) -> HostArray:
        return array.numpy()

    def to_float32_numpy(self, array: Array) -> HostArray:
        return self.to_numpy(array.astype("float32"))

    def variable(self, array: Array) -> Array:
        array = array.detach()
        array.stop_gradient = False
        return array

    def gradients(self, loss: Array, variables: Sequence[Array]) -> list[Array]:
        return self._paddle.grad([loss], list(variables))

    def matmul(self, a: Array, b: Array, transposed: bool = False) -> Array:
        if self._cpu_matmul:
            return self._cpu_matmul.apply(a, b, transposed)
        return self._paddle.matmul(a, b, transpose_y=transposed)

    def softmax(self, x: Array) -> Array:
        return self._paddle.nn.functional.softmax(x, -1)

    def silu(self, x: Array) -> Array:
        return self._paddle.nn.functional.silu(x)

    def concat(self, arrays: Sequence[Array]) -> Array:
        return self._paddle.concat(list(arrays), -1)


def _numpy_matmul(paddle: Any) -> Any:
    """Paddle's own matmul is several times slower on a CPU than NumPy's on the same memory."""

    def view(array: Array) -> HostArray:
        return np.from_dlpack(array.detach())

    def product(a: HostArray, b: HostArray) -> Array:
        out = paddle.empty([*a.shape[:-1], b.shape[-1]], "float32")
        np.matmul(a, b, out=view(out))
        return out

    class NumpyMatmul(paddle.autograd.PyLayer):  # type: ignore[misc]
        @staticmethod
        def forward(context: Any, a: Array, b: Array, transposed: bool) -> Array:
            context.save_for_backward(a, b)
            context.transposed, context.frozen = transposed, (a.stop_gradient, b.stop_gradient)
            return product(view(a), view(b).mT if transposed else view(b))

        @staticmethod
        def backward(context: Any, out: Array) -> tuple[Array, Array]:
            a, b, grad = map(view, (*context.saved_tensor(), out))
            to_a, to_b = (grad, b.mT), (a.mT, grad)
            if context.transposed:
                to_a, to_b = (grad, b), (grad.mT, a)
            a_frozen, b_frozen = context.frozen
            return None if a_frozen else product(*to_a), None if b_frozen else product(*to_b)

    return NumpyMatmul


class Torch:
    def __init__(self, on_gpu: bool) -> None:
        import torch

        self._torch: Any = torch
        self._device = "cuda" if on_gpu else "cpu"
        if on_gpu:
            torch.set_float32_matmul_precision("high")  # tensor cores, as Paddle has by default

    def array(self, values: HostArray) -> Array:
        return self._torch.tensor(values, device=self._device)

    def to_numpy(self, array: Array) -> HostArray:
        return array.detach().cpu().numpy()

    def to_float32_numpy(self, array: Array) -> HostArray:
        return self.to_numpy(array.float())

    def variable(self, array: Array) -> Array:
        return array.detach().requires_grad_()

    def gradients(self, loss: Array, variables: Sequence[Array]) -> list[Array]:
        return list(self._torch.autograd.grad(loss, variables))

    def matmul(self, a: Array, b: Array, transposed: bool = False) -> Array:
        return a @ (b.mT if transposed else b)

    def softmax(self, x: Array) -> Array:
        return x.softmax(-1)

    def silu(self, x: Array) -> Array:
        return self._torch.nn.functional.silu(x)

    def concat(self, arrays: Sequence[Array]) -> Array:
        return self._torch.cat(list(arrays), -1)


def open_framework(backend: Backend) -> Framework:
    return (Paddle if backend.library == "paddle" else Torch)(on_gpu=backend.device == "cuda")
