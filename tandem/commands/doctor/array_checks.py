"""What the checks of single ops share: arrays go to the device, and results are compared."""

from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tandem.commands.doctor.reference import Floats, require
from tandem.ops.backend import Backend
from tandem.ops.device import Device
from tandem.ops.tensor import DType, Tensor

WIDTH = 256


class ArrayChecks:
    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self._rng = np.random.default_rng(0)

    @cached_property
    def _device(self) -> Device:
        return self._backend.open(threads=2)

    def _put(self, values: Floats, dtype: DType | None = None) -> Tensor:
        return self._fill(
            self._device.zeros(values.shape, dtype or self._device.activations), values
        )

    def _matrix(self, values: Floats) -> Tensor:
        return self._device.matrix(self._put(values, "bfloat16"))

    def _get(self, tensor: Tensor) -> NDArray[Any]:
        [data] = self._device.download([tensor])()
        return data.view(str(tensor.dtype)).reshape(tensor.shape)

    def _fill(self, tensor: Tensor, values: Floats) -> Tensor:
        bits = values.astype(np.float32).view(np.uint32)
        is_bfloat16 = str(tensor.dtype) == "bfloat16"
        self._device.write(tensor, (bits >> 16).astype(np.uint16) if is_bfloat16 else bits)
        return tensor

    def _compare(self, *pairs: tuple[Tensor, Floats]) -> str:
        errors = []
        for tensor, expected in pairs:
            [data] = self._device.download([tensor])()
            if str(tensor.dtype) == "bfloat16":
                data = data.view(np.uint16).astype(np.uint32) << 16
            differences = np.linalg.norm(
                data.view(np.float32).reshape(expected.shape) - expected, axis=-1
            )
            errors += list(differences / np.linalg.norm(expected, axis=-1))
        text = f"differs from NumPy by {np.max(errors):.1e} of a row's length"
        require(np.max(errors) < (1e-2 if self._backend.device == "cuda" else 1e-4), text)
        return text
