"""Checks the ops of an EAGLE-3 head against NumPy."""

import numpy as np

from tandem.commands.doctor.array_checks import WIDTH, ArrayChecks
from tandem.commands.doctor.reference import random_bfloat16, rms_norm


class Eagle3Checks(ArrayChecks):
    def capture_residual(self) -> str:
        x = random_bfloat16(self._rng, 5, WIDTH)
        out = self._put(np.zeros((5, 2 * WIDTH)))
        self._device.kernels.capture_residual(self._put(x, "float32"), None, 0, out, 1, 5)
        return self._compare((out, np.hstack([0 * x, x])))

    def eagle3_inputs(self) -> str:
        x, previous = random_bfloat16(self._rng, 2, 5, WIDTH)
        a, b = random_bfloat16(self._rng, 2, WIDTH)
        weights = (self._put(a, "bfloat16"), self._put(b, "bfloat16"))
        residual, out = self._put(x, "float32"), self._put(np.zeros((5, 2 * WIDTH)))
        inputs = (residual, self._put(previous), weights)
        self._device.kernels.eagle3_inputs(*inputs, 1e-6, False, out, 5)
        both = np.hstack([rms_norm(x, a), rms_norm(previous, b)])
        return self._compare((out, both), (residual, previous))
