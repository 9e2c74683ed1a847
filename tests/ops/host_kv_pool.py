"""A KV pool of two layers on the host, laid out by NumPy. It starts out full of NaNs."""

import numpy as np

from tandem.ops.layer_cache import AttentionCache
from tests.ops.harness import bfloat16_bits, from_bits, normal

LAYER = 1
_EXPONENTS, _MANTISSAS = np.divmod(np.arange(127), 8)
_SIZES = (_MANTISSAS / 8 + (_EXPONENTS > 0)) * 2.0 ** (np.maximum(_EXPONENTS, 1) - 7)
FP8 = np.concatenate([_SIZES, [np.nan], -_SIZES, [np.nan]])  # the value of each E4M3 code
FP8_CODES = np.flatnonzero(np.isfinite(FP8))


class HostKVPool:
    """`locations` are arrays of blocks and of slots. Values there are [locations, slabs, dim]."""

    def __init__(self, harness, shape, dim, element, rope_dim=0, padding=0):
        *slabs, block_size = shape  # blocks, planes and heads
        self._harness, self._element = harness, element
        self._is_quantized = element != "auto"
        self._act = np.dtype("u2" if harness.device.activations == "bfloat16" else "f4")
        fields = [
            ("vectors", {"auto": self._act, "int8": "i1", "fp8": "u1"}[element], (block_size, dim)),
            ("rotated", self._act, (block_size, rope_dim)),
            ("scales", "f4", (block_size, int(self._is_quantized))),
        ]
        slab = np.dtype([*fields, ("padding", "u1", (-np.dtype(fields).itemsize % 16 + padding,))])
        self._bytes = np.full((2, *slabs, slab.itemsize), 255, np.uint8)
        self._slabs = self._bytes.view(slab).reshape(2, slabs[0], -1)[LAYER]

    def fill(self, rng, locations, factors=1):
        """Writes random vectors and rotated keys, which bfloat16 holds exactly. Returns them.
        `factors` multiply a quantized pool's scales."""
        (block, slot), slabs = locations, self._slabs
        vectors, rotated = (slabs[part][block, :, slot].shape for part in ("vectors", "rotated"))
        if self._is_quantized:
            is_fp8 = self._element == "fp8"
            codes = rng.choice(FP8_CODES, vectors) if is_fp8 else rng.integers(-127, 128, vectors)
            self.write(locations, codes, factors * 2.0 ** rng.integers(-8, -5, (*vectors[:2], 1)))
        else:
            self.store(locations, normal(rng, *vectors))
        slabs["rotated"][block, :, slot] = self._to_activations(normal(rng, *rotated))
        return self.read(locations)[:2]

    def store(self, locations, vectors):
        self._slabs["vectors"][locations[0], :, locations[1]] = self._to_activations(vectors)

    def mark_overflowed(self, block, slot):
        """As `cache_latents` leaves a latent vector that has."""
        self._slabs["vectors"][block, :, slot] = 0
        self._slabs["rotated"][block, :, slot, 0] = self._to_activations(np.nan)

    def write(self, locations, codes, scales):
        (block, slot), slabs = locations, self._slabs
        slabs["vectors"][block, :, slot], slabs["scales"][block, :, slot] = codes, scales

    def read(self, locations):
        """Vectors, rotated keys, and any scales."""
        (block, slot), slabs = locations, self._slabs
        vectors, rotated, steps = (slabs[part][block, :, slot] for part in slabs.dtype.names[:3])
        vectors = FP8[vectors] if self._element == "fp8" else vectors
        vectors = vectors * np.float64(steps) if self._is_quantized else self._to_float(vectors)
        return vectors, self._to_float(rotated), steps

    def assert_holds_only(self, locations, vectors, rotated=None):
        got, got_rotated, steps = self.read(locations)
        if self._element == "fp8":
            sizes = np.abs(vectors)
            assert np.allclose(448 * steps, sizes.max(-1, keepdims=True), rtol=0.012)
            assert (from_bits(bfloat16_bits(steps)) == steps).all()
            spacing = np.exp2(np.floor(np.log2(np.maximum(sizes / steps, 2**-6))) - 3) * steps
            slack = 0.57 if self._act == "u2" else 0.51  # a GPU has rounded to bfloat16 before
            noise = 1e-4 * sizes.max(-1, keepdims=True) + 1e-20  # of RoPE's angles in float32
            assert (np.abs(got - vectors) <= slack * spacing + noise).all()
        elif self._element == "int8":  # there by up to half a step
            slack = 1.01 if self._act == "u2" else 0.51
            assert np.allclose(127 * steps, np.abs(vectors).max(-1, keepdims=True), rtol=0.01)
            assert (np.abs(got - vectors) <= slack * steps + 1e-20).all()
        else:
            self._harness.assert_close(got + 1e-20, vectors + 1e-20)  # some are all zeros
        if rotated is not None:
            self._harness.assert_close(got_rotated, rotated)
        for part in self._slabs.dtype.names[:3]:
            field = self._slabs[part]
            field[locations[0], :, locations[1]] = np.frombuffer(
                b"\xff" * field.itemsize, field.dtype
            )
        assert (self._bytes == 255).all()

    def upload(self):
        data, device = self._bytes, self._harness.device
        shape = data.shape if self._is_quantized else data.view(self._act).shape
        self._tensor = device.zeros(shape, "uint8" if self._is_quantized else device.activations)
        device.write(self._tensor, data)
        if self._element == "fp8":
            return AttentionCache(device.kernels.view_fp8(self._tensor.data_ptr(), shape), LAYER)
        return AttentionCache(self._tensor, LAYER)

    def download(self):
        self._bytes.reshape(-1)[:] = self._harness.device.download([self._tensor])()[0]

    def _to_activations(self, values):
        return bfloat16_bits(values) if self._act == "u2" else values

    def _to_float(self, values):
        return np.float64(from_bits(values) if self._act == "u2" else values)
