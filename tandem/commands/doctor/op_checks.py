"""Checks the ops that need no running request, each by itself against NumPy."""

from collections.abc import Callable
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tandem.commands.doctor import quant_reference, vision_reference
from tandem.commands.doctor.reference import Floats, random_bfloat16, require, rms_norm, silu
from tandem.engine.batch_limits import BatchLimits
from tandem.engine.kv_cache.host_pool import HostPool
from tandem.engine.kv_cache.kv_layout import KVLayout
from tandem.engine.kv_cache.kv_pool import KVPool
from tandem.engine.runner.input_batch import allocate_batch
from tandem.engine.scheduler.output import TEXT
from tandem.ops.backend import Backend
from tandem.ops.batch import BoundBatch, MultimodalMerge
from tandem.ops.device import Device
from tandem.ops.quant_gemm import (
    SWIGLU,
    DeferredNorm,
    MatrixShape,
    PlainWeight,
    QuantFormat,
    QuantWeights,
)
from tandem.ops.tensor import DType, Tensor, rows_as_float32

_WIDTH = 256
_ROUNDED_FORMATS = (QuantFormat("int8", 128), QuantFormat("int4", 32), QuantFormat("fp8"))
_FORMATS = (
    *_ROUNDED_FORMATS,
    QuantFormat("fp8", 128),
    QuantFormat("fp4", 16),
    QuantFormat("bfloat16"),
)


class OpChecks:
    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self._rng = np.random.default_rng(0)

    def by_name(self) -> dict[str, Callable[[], str]]:
        """Each check has the name of its op."""
        return {
            "random_weights": self.random_weights,
            "embed": self.embed,
            "gather": self.gather,
            "multimodal_merge": self.multimodal_merge,
            "rms_norm": self.rms_norm,
            "norm_in_place": self.norm_in_place,
            "sum_rms_norms": self.sum_rms_norms,
            "soft_cap": self.soft_cap,
            "matmul": self.matmul,
            "round_weight": self.round_weight,
            "measure_columns": self.measure_columns,
            "pack_weight": self.pack_weight,
            "quant_gemm": self.quant_gemm,
            "norm_quant_gemm": self.norm_quant_gemm,
            "swiglu": self.swiglu,
            "gated_matmul": self.gated_matmul,
            "copy_blocks": self.copy_blocks,
            "copy_host_blocks": self.copy_host_blocks,
            "patchify": self.patchify,
            "layer_norm": self.layer_norm,
            "activate": self.activate,
            "vision_rope": self.vision_rope,
            "vision_norm_rope": self.vision_norm_rope,
            "vision_attention": self.vision_attention,
            "embed_positions": self.embed_positions,
            "pool_patches": self.pool_patches,
            "add_deepstack": self.add_deepstack,
        }

    def random_weights(self) -> str:
        out = self._device.zeros([100, _WIDTH], "bfloat16")
        self._device.kernels.random_weights(out, 0, _WIDTH, seed=0, mean=1, deviation=0.5)
        values = rows_as_float32(out, self._device.fetch(out), np.arange(100))
        text = f"has mean {values.mean():.3f} and deviation {values.std():.3f}, for 1 and 0.5"
        require(abs(values.mean() - 1) < 0.02 and abs(values.std() - 0.5) < 0.02, text)
        return text

    def embed(self) -> str:
        table, ids = random_bfloat16(self._rng, 40, _WIDTH), np.array([39, 0, 7], np.int32)
        out = self._device.zeros([3, _WIDTH], "float32")
        self._device.kernels.embed(self._device.put(ids), self._matrix(table), out, 3)
        return self._compare((out, table[ids]))

    def gather(self) -> str:
        x, ids = random_bfloat16(self._rng, 9, _WIDTH), np.array([8, 2], np.int32)
        out = self._put(np.zeros((2, _WIDTH)))
        self._device.kernels.gather(self._device.put(ids), self._put(x), out, 2)
        return self._compare((out, x[ids]))

    def multimodal_merge(self) -> str:
        device, (cache, x) = self._device, random_bfloat16(self._rng, 2, 3, _WIDTH)
        device.kernels.multimodal_merge(*self._merge(cache), out := self._put(x, "float32"), 1, 3)
        return self._compare((out, np.stack([cache[2], x[1], cache[0]])))

    def add_deepstack(self) -> str:
        (*features, x), kernels = random_bfloat16(self._rng, 3, 3, _WIDTH), self._device.kernels
        kernels.add_deepstack(
            *self._merge(np.hstack(features)), 0, out := self._put(x, "float32"), 1, 3
        )
        return self._compare((out, x + np.stack([features[1][2], 0 * x[1], features[1][0]])))

    def _merge(self, cache: Floats) -> tuple[BoundBatch, MultimodalMerge]:
        """Three tokens: the cache's last row, a text token, and the cache's first row."""
        device = self._device
        bound = allocate_batch(device, BatchLimits(1, 16, 3, 16))  # all its tokens are of row 0
        marks = np.array([[2, 0, 0, 0], [TEXT, 0, 0, 0], [0, 0, 0, 0]], np.int32)
        firsts, text, vision = (device.zeros([3], "int32") for _ in range(3))
        return bound, MultimodalMerge(self._put(cache), device.put(marks), firsts, text, vision)

    def rms_norm(self) -> str:
        (x, delta), weight = (
            random_bfloat16(self._rng, 2, 5, _WIDTH),
            random_bfloat16(self._rng, _WIDTH),
        )
        inputs = (self._put(x, "float32"), self._put(delta), self._put(weight, "bfloat16"))
        self._device.kernels.rms_norm(*inputs, 1e-6, out := self._put(0 * x), 5)
        return self._compare((out, rms_norm(x + delta, weight)))

    def norm_in_place(self) -> str:
        x, weight = random_bfloat16(self._rng, 5, _WIDTH), random_bfloat16(self._rng, _WIDTH)
        out = self._put(x)
        self._device.kernels.norm_in_place(out, self._put(weight, "bfloat16"), 1e-6, 5)
        return self._compare((out, rms_norm(x, weight)))

    def sum_rms_norms(self) -> str:
        (x, y), (a, b) = (
            random_bfloat16(self._rng, 2, *shape) for shape in ([5, _WIDTH], [_WIDTH])
        )
        weights = (self._put(a, "bfloat16"), self._put(b, "bfloat16"))
        self._device.kernels.sum_rms_norms(out := self._put(x), self._put(y), weights, 1e-6, 5)
        return self._compare((out, rms_norm(x, a) + rms_norm(y, b)))

    def soft_cap(self) -> str:
        logits = random_bfloat16(self._rng, 3, _WIDTH)
        cap = float(logits.std())
        self._device.kernels.soft_cap(out := self._put(logits, "float32"), cap, 3)
        return self._compare((out, cap * np.tanh(logits / cap)))

    def matmul(self) -> str:
        weight, results = random_bfloat16(self._rng, 512, _WIDTH), []
        for tokens in (3, 100):  # on a GPU, our kernel and cuBLASLt
            x, out = random_bfloat16(self._rng, tokens, _WIDTH), self._put(np.zeros((tokens, 512)))
            self._device.kernels.matmul(self._put(x), self._matrix(weight), None, out, tokens)
            results.append((out, x @ weight.T))
        return self._compare(*results)

    def round_weight(self) -> str:
        weight, texts = random_bfloat16(self._rng, 16, _WIDTH), []
        for format, limit in zip(_ROUNDED_FORMATS, (0.01, 0.12, 0.04), strict=True):
            blank = quant_reference.random_matrix(self._rng, format, *weight.shape)
            out = self._plain(blank if format.element == "fp8" else blank._replace(row_scales=None))
            self._device.kernels.round_weight(self._put(weight, "bfloat16"), format, out)
            self._device.synchronize()
            parts = (None if part is None else self._get(part) for part in out[1:])
            rounded = quant_reference.QuantMatrix(self._get(out.codes), *parts).values(format)
            error = np.linalg.norm(rounded - weight) / np.linalg.norm(weight)
            texts.append(f"{error:.1%} in {format.element}")
            require(error < limit, f"changes a matrix by {texts[-1]}")
        return f"changes a matrix by {', '.join(texts)}"

    def measure_columns(self) -> str:
        weight = random_bfloat16(self._rng, 16, _WIDTH)
        out = self._put(np.zeros((2, _WIDTH)), "float32")
        self._device.kernels.measure_columns(self._put(weight, "bfloat16"), out)
        return self._compare((out, np.stack([(weight**2).sum(0), abs(weight).max(0)])))

    def pack_weight(self) -> str:
        """The layout is the back end's own, so a product with the identity reads it back."""
        return self._compare(*(self._product(format, np.eye(_WIDTH)) for format in _FORMATS))

    def quant_gemm(self) -> str:
        # FP8 holds these inputs, so it does not matter whether a GPU rounds them to it.
        inputs = [self._rng.integers(-8, 9, (tokens, _WIDTH)) / 4 for tokens in (1, 100)]
        return self._compare(*(self._product(format, x) for format in _FORMATS for x in inputs))

    def norm_quant_gemm(self) -> str:
        """Inputs that are all equally large are normed to their signs, which FP8 holds."""
        signs, weight = self._rng.choice([-1.0, 1.0], (100, _WIDTH)), np.ones(_WIDTH)
        inputs = (self._put(3 * signs, "float32"), None, self._put(weight, "bfloat16"))
        norm = DeferredNorm(*inputs, 1e-6, self._put(0 * signs))
        return self._compare(self._product(QuantFormat("fp8"), signs, norm))

    def swiglu(self) -> str:
        gate, up = random_bfloat16(self._rng, 2, 3, _WIDTH)
        self._device.kernels.swiglu(self._put(np.hstack([gate, up])), out := self._put(0 * up), 3)
        return self._compare((out, silu(gate) * up))

    def gated_matmul(self) -> str:
        tokens, size = 1024, 2048  # enough for Hopper to use one kernel
        x, weight = (random_bfloat16(self._rng, rows, 512) for rows in (tokens, 2 * size))
        gate, up = np.hsplit(x @ (weight := weight / 32).T, 2)
        halves, out = self._put(np.zeros((tokens, 2 * size))), self._put(0 * up)
        inputs = (self._put(x), self._matrix(weight), None, SWIGLU)
        self._device.kernels.gated_matmul(*inputs, halves, out, tokens)
        return self._compare((out, silu(gate) * up))

    def copy_blocks(self) -> str:
        layout = KVLayout(2, 2, 16, 64, self._device.activations, 0)
        source, target = KVPool(self._device, layout, 4), KVPool(self._device, layout, 4)
        data = self._rng.integers(0, 127, 2 * layout.block_bytes, np.uint8)
        source.write([3, 1], data)
        target.write([0, 2], 0 * data)  # or its staging memory might still hold the data
        target.copy_from(target.view(source.memory, 4), [3, 1], [0, 2])
        require(np.array_equal(target.read([0, 2]), data), "the blocks did not arrive as they left")
        return "blocks pass from the host to a pool, to another, and back"

    def copy_host_blocks(self) -> str:
        layout = KVLayout(2, 2, 16, 64, self._device.activations, 0)
        host = HostPool(pool := KVPool(self._device, layout, 4), 2)
        data = self._rng.integers(0, 127, 2 * layout.block_bytes, np.uint8)
        pool.write([3, 1], data)
        pool.write([0, 2], 0 * data)
        host.copy("save", [3, 1], [1, 0]).result()
        host.copy("restore", [0, 2], [1, 0]).result()
        require(
            np.array_equal(pool.read([0, 2]), data), "the blocks did not come back as they left"
        )
        return "blocks pass to the host tier and back"

    def patchify(self) -> str:
        device, pixels = self._device, self._rng.integers(0, 256, (4, 8, 3), np.uint8)
        device.write(uploaded := device.zeros([pixels.size], "uint8"), pixels)
        places = device.put(np.array([[0, 24, 0, 0], [12, 24, 0, 1]], np.int32))
        palette, out = np.tile(np.arange(256.0), (3, 1)), self._put(np.zeros((2, 48)))
        device.kernels.patchify(uploaded, places, self._put(palette, "float32"), 4, out, 2)
        return self._compare((out, pixels.reshape(4, 2, 4, 3).transpose(1, 3, 0, 2).reshape(2, 48)))

    def layer_norm(self) -> str:
        (x, delta), affine = (
            random_bfloat16(self._rng, 2, 5, _WIDTH),
            random_bfloat16(self._rng, 2, _WIDTH),
        )
        weight, bias = (self._put(vector, "bfloat16") for vector in affine)
        inputs = (self._put(x, "float32"), self._put(delta), weight, bias)
        self._device.kernels.layer_norm(*inputs, 1e-6, out := self._put(0 * x), 5)
        return self._compare((out, vision_reference.layer_norm(x + delta, *affine)))

    def activate(self) -> str:
        x = random_bfloat16(self._rng, 3, _WIDTH)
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
        table, weights = random_bfloat16(self._rng, 9, _WIDTH), random_bfloat16(self._rng, 3, 4)
        indices, out = self._rng.integers(0, 9, (3, 4), np.int32), self._put(table[:3], "float32")
        taps = (self._device.put(indices), self._put(weights, "float32"))
        self._device.kernels.embed_positions(self._put(table, "bfloat16"), *taps, out, 3)
        return self._compare((out, (table[indices] * weights[..., None]).sum(1)))

    def pool_patches(self) -> str:
        x = random_bfloat16(self._rng, 8, _WIDTH)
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

    @cached_property
    def _device(self) -> Device:
        return self._backend.open(threads=2)

    def _put(self, values: Floats, dtype: DType | None = None) -> Tensor:
        return self._fill(
            self._device.zeros(values.shape, dtype or self._device.activations), values
        )

    def _matrix(self, values: Floats) -> Tensor:
        return self._device.matrix(self._put(values, "bfloat16"))

    def _plain(self, matrix: quant_reference.QuantMatrix) -> PlainWeight:
        codes = self._device.zeros(matrix.codes.shape, "uint8")
        self._device.write(codes, matrix.codes)
        floats = (None if part is None else self._put(part, "float32") for part in matrix[1:])
        return PlainWeight(codes, *floats)

    def _product(
        self, format: QuantFormat, x: Floats, norm: DeferredNorm | None = None
    ) -> tuple[Tensor, Floats]:
        """Of x and a random matrix, on the device and in NumPy. There the `norm` may make x."""
        device, kernels = self._device, self._device.kernels
        shape = MatrixShape(format, 512, _WIDTH)
        if format.element == "bfloat16":
            values = random_bfloat16(self._rng, shape.rows, _WIDTH)
            plain = PlainWeight(self._put(values, "bfloat16"))
        else:
            matrix = quant_reference.random_matrix(self._rng, format, shape.rows, _WIDTH)
            values, plain = matrix.values(format), self._plain(matrix)
        weights = QuantWeights(device.allocate_weights(1, kernels.quant_weight_bytes(shape)), shape)
        scratch = device.zeros([kernels.quant_scratch_bytes(weights, len(x), len(x)) + 1], "uint8")
        inputs, out = self._put(x), self._put(np.zeros((len(x), shape.rows)))
        kernels.pack_weight(plain, weights, 0)
        device.synchronize()
        if norm:
            kernels.norm_quant_gemm(norm, weights, None, out, len(x), scratch)
        else:
            kernels.quant_gemm(inputs, weights, None, out, len(x), scratch)
        device.synchronize()
        return out, x @ values.T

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
