"""Checks the ops of the vision towers, each by itself against NumPy."""

import numpy as np

from tandem.commands.doctor import vision_reference
from tandem.commands.doctor.array_checks import WIDTH, ArrayChecks
from tandem.commands.doctor.reference import random_bfloat16, rms_norm, silu


class VisionChecks(ArrayChecks):
    def patchify(self) -> str:
        device, pixels = self._device, self._rng.integers(0, 256, (4, 8, 3), np.uint8)
        device.write(uploaded := device.zeros([pixels.size], "uint8"), pixels)
        places = device.put(np.array([[0, 24, 0, 0], [12, 24, 0, 1]], np.int32))
        palette, out = np.tile(np.arange(256.0), (3, 1)), self._put(np.zeros((2, 48)))
        device.kernels.patchify(uploaded, places, self._put(palette, "float32"), 4, out, 2)
        return self._compare((out, pixels.reshape(4, 2, 4, 3).transpose(1, 3, 0, 2).reshape(2, 48)))

    def layer_norm(self) -> str:
        (x, delta), affine = (
            random_bfloat16(self._rng, 2, 5, WIDTH),
            random_bfloat16(self._rng, 2, WIDTH),
        )
        weight, bias = (self._put(vector, "bfloat16") for vector in affine)
        inputs = (self._put(x, "float32"), self._put(delta), weight, bias)
        self._device.kernels.layer_norm(*inputs, 1e-6, out := self._put(0 * x), 5)
        return self._compare((out, vision_reference.layer_norm(x + delta, *affine)))

    def activate(self) -> str:
        x = random_bfloat16(self._rng, 3, WIDTH)
        self._device.kernels.activate(out := self._put(x), "quick_gelu", 3)
        return self._compare((out, silu(1.702 * x) / 1.702))

    def vision_rope(self) -> str:
        qkv, frequencies = random_bfloat16(self._rng, 3, 6, 80), random_bfloat16(self._rng, 20)
        places, out = self._rng.integers(0, 9, (3, 4), np.int32), self._put(qkv.reshape(3, -1))
        inputs = (self._device.put(places), self._put(frequencies, "float32"))
        self._device.kernels.vision_rope(out, 2, *inputs, 3)
        angles = (places[:, 2:, None] * frequencies).reshape(3, -1)
        qkv[:, :4] = vision_reference.rotate(qkv[:, :4], angles)
        return self._compare((out, qkv.reshape(3, -1)))

    def vision_norm_rope(self) -> str:
        qkv, frequencies = random_bfloat16(self._rng, 3, 3, 72), random_bfloat16(self._rng, 18)
        places, out = self._rng.integers(0, 9, (3, 4), np.int32), self._put(qkv.reshape(3, -1))
        weights = random_bfloat16(self._rng, 2, 72)
        inputs = (
            self._device.put(places),
            self._put(frequencies, "float32"),
            self._put(weights.ravel(), "bfloat16"),
        )
        self._device.kernels.vision_norm_rope(out, 1, *inputs, 1e-6, 1.0, 3)
        qkv = rms_norm(qkv, np.vstack([weights, np.ones(72)]))
        for half, along in zip(np.split(qkv[:, :2], 2, -1), (3, 2), strict=True):
            half[:] = vision_reference.rotate(half, places[:, along, None] * frequencies)
        return self._compare((out, qkv.reshape(3, -1)))

    def embed_positions(self) -> str:
        table, weights = random_bfloat16(self._rng, 9, WIDTH), random_bfloat16(self._rng, 3, 4)
        indices, out = self._rng.integers(0, 9, (3, 4), np.int32), self._put(table[:3], "float32")
        taps = (self._device.put(indices), self._put(weights, "float32"))
        self._device.kernels.embed_positions(self._put(table, "bfloat16"), *taps, out, 3)
        return self._compare((out, (table[indices] * weights[..., None]).sum(1)))

    def pool_patches(self) -> str:
        x = random_bfloat16(self._rng, 8, WIDTH)
        self._device.kernels.pool_patches(
            None, self._put(x), 4, out := self._put(x[:2], "float32"), 2
        )
        return self._compare((out, x.reshape(2, 4, -1).mean(1)))

    def vision_attention(self) -> str:
        starts, results = self._device.put(np.array([0, 20, 160], np.int32)), []
        for size in (64, 72, 80):  # a GPU has a kernel for each
            qkv, out = (
                random_bfloat16(self._rng, 160, 3, 2, size),
                self._put(np.zeros((160, 2 * size))),
            )
            inputs = self._put(qkv.reshape(160, -1))
            self._device.kernels.vision_attention(inputs, 2, starts, 2, out, 160)
            self._device.synchronize()
            results.append((out, np.vstack([*map(vision_reference.attend, np.split(qkv, [20]))])))
        return self._compare(*results)

    def clamp(self) -> str:
        x, bounds = random_bfloat16(self._rng, 3, WIDTH), np.array([-0.5, 1])
        out = self._put(np.zeros((3, 2 * WIDTH)))
        self._device.kernels.clamp(self._put(x), self._put(bounds, "bfloat16"), out, 3, WIDTH)
        return self._compare((out, np.hstack([0 * x, x.clip(*bounds)])))
