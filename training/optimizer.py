"""Muon for the matrices and Adam for the vectors, written once for both tensor libraries.

Muon evens out the singular values of each update. A step takes longer than with Adam alone, but a
head trains for only a few hundred steps, and ends up much better.
"""

import math

from tandem.ops.tensor_library import Array
from tandem.training.autograd import Framework

_MOMENTUM = 0.9
_SQUARES_MOMENTUM = 0.95
_QUINTIC = (3.4445, -4.7750, 2.0315)  # Keller Jordan's, which drives singular values toward 1
_ITERATIONS = 3


class Optimizer:
    def __init__(self, framework: Framework, weights: dict[str, Array]) -> None:
        self.steps = 0
        self._f = framework
        self._weights = weights
        self._means: dict[str, Array] = dict.fromkeys(weights, 0.0)
        self._squares: dict[str, Array] = dict.fromkeys(weights, 0.0)

    def step(self, loss: Array, learning_rate: float) -> None:
        """Replaces the weights in their dict. A value changes by about `learning_rate` or less."""
        gradients = self._f.gradients(loss, list(self._weights.values()))
        self.steps += 1
        for name, gradient in zip(list(self._weights), gradients, strict=True):
            self._means[name] = mean = _moving_average(self._means[name], gradient, _MOMENTUM)
            if gradient.ndim == 2:
                update = self._orthogonalize(_moving_average(mean, gradient, _MOMENTUM))
            else:
                update = self._adam(name, mean, gradient)
            self._weights[name] = self._f.variable(
                self._weights[name].detach() - learning_rate * update
            )

    def _adam(self, name: str, mean: Array, gradient: Array) -> Array:
        self._squares[name] = _moving_average(
            self._squares[name], gradient * gradient, _SQUARES_MOMENTUM
        )
        unbiased = math.sqrt(1 - _SQUARES_MOMENTUM**self.steps) / (1 - _MOMENTUM**self.steps)
        return unbiased * mean * (self._squares[name] + 1e-16).rsqrt()

    def _orthogonalize(self, x: Array) -> Array:
        f, (rows, columns), (a, b, c) = self._f, x.shape, _QUINTIC
        if rows > columns:
            return self._orthogonalize(x.T.contiguous()).T.contiguous()
        x = x * ((x * x).sum() + 1e-20).rsqrt()
        for _ in range(_ITERATIONS):
            gram = f.matmul(x, x, transposed=True)
            x = a * x + f.matmul(b * gram + c * f.matmul(gram, gram), x)
        return x * (0.3 * math.sqrt(columns))


def _moving_average(old: Array, new: Array, momentum: float) -> Array:
    return (1 - momentum) * new + momentum * old
