"""Checks the ops that need no running request, each by itself against NumPy."""

from collections.abc import Callable

import numpy as np

from tandem.commands.doctor import quant_reference
from tandem.commands.doctor.array_checks import WIDTH
from tandem.commands.doctor.eagle3_checks import Eagle3Checks
from tandem.commands.doctor.expert_checks import ExpertChecks
from tandem.commands.doctor.lora_checks import LoraChecks
from tandem.commands.doctor.reference import Floats, random_bfloat16, require, rms_norm, silu
from tandem.commands.doctor.vision_checks import VisionChecks
from tandem.engine.batch_limits import BatchLimits
from tandem.engine.kv_cache.host_pool import HostPool
from tandem.engine.kv_cache.kv_layout import KVLayout
from tandem.engine.kv_cache.kv_pool import KVPool
from tandem.engine.runner.input_batch import allocate_batch
from tandem.engine.scheduler.output import TEXT
from tandem.ops.batch import BoundBatch, MultimodalMerge
from tandem.ops.matmul import SQUARES_COLUMNS
from tandem.ops.per_layer_input import LayerInputs
from tandem.ops.quant_gemm import (
    SWIGLU,
    DeferredMatmul,
    DeferredNorm,
    MatrixShape,
    PlainWeight,
    QuantFormat,
    QuantWeights,
)
from tandem.ops.tensor import Tensor, rows_as_float32

_ROUNDED_FORMATS = (QuantFormat("int8", 128), QuantFormat("int4", 32), QuantFormat("fp8"))
_FORMATS = (
    *_ROUNDED_FORMATS,
    QuantFormat("fp8", 128),
    QuantFormat("fp4", 16),
    QuantFormat("bfloat16"),
)


class OpChecks(Eagle3Checks, ExpertChecks, LoraChecks, VisionChecks):
    def by_name(self) -> dict[str, Callable[[], str]]:
        """Each check has the name of its op."""
        return {
            "random_weights": self.random_weights,
            "cast_weight": self.cast_weight,
            "embed": self.embed,
            "gather": self.gather,
            "multimodal_merge": self.multimodal_merge,
            "rms_norm": self.rms_norm,
            "fold_norm": self.fold_norm,
            "norm_in_place": self.norm_in_place,
            "sum_rms_norms": self.sum_rms_norms,
            "add_normed": self.add_normed,
            "gate_layer_input": self.gate_layer_input,
            "capture_residual": self.capture_residual,
            "eagle3_inputs": self.eagle3_inputs,
            "keep_clusters": self.keep_clusters,
            "soft_cap": self.soft_cap,
            "matmul": self.matmul,
            "round_weight": self.round_weight,
            "measure_columns": self.measure_columns,
            "pack_weight": self.pack_weight,
            "quant_gemm": self.quant_gemm,
            "norm_quant_gemm": self.norm_quant_gemm,
            "swiglu": self.swiglu,
            "gated_matmul": self.gated_matmul,
            "group_by_adapter": self.group_by_adapter,
            "add_lora": self.add_lora,
            "moe_list_rows": self.moe_list_rows,
            "moe_clear_rows": self.moe_clear_rows,
            "moe_partial_sum": self.moe_partial_sum,
            "round_to_fp8": self.round_to_fp8,
            "copy_blocks": self.copy_blocks,
            "copy_host_blocks": self.copy_host_blocks,
            "patchify": self.patchify,
            "layer_norm": self.layer_norm,
            "clamp": self.clamp,
            "activate": self.activate,
            "vision_rope": self.vision_rope,
            "vision_norm_rope": self.vision_norm_rope,
            "vision_attention": self.vision_attention,
            "embed_positions": self.embed_positions,
            "pool_patches": self.pool_patches,
            "add_deepstack": self.add_deepstack,
        }

    def random_weights(self) -> str:
        out = self._device.zeros([100, WIDTH], "bfloat16")
        self._device.kernels.random_weights(out, 0, WIDTH, seed=0, mean=1, deviation=0.5)
        values = rows_as_float32(out, self._device.fetch(out), np.arange(100))
        text = f"has mean {values.mean():.3f} and deviation {values.std():.3f}, for 1 and 0.5"
        require(abs(values.mean() - 1) < 0.02 and abs(values.std() - 0.5) < 0.02, text)
        return text

    def embed(self) -> str:
        table, ids = random_bfloat16(self._rng, 40, WIDTH), np.array([39, 0, 7], np.int32)
        out = self._device.zeros([3, WIDTH], "float32")
        self._device.kernels.embed(self._device.put(ids), self._matrix(table), out, 3)
        return self._compare((out, table[ids]))

    def gather(self) -> str:
        x, ids = random_bfloat16(self._rng, 9, WIDTH), np.array([8, 2], np.int32)
        out = self._put(np.zeros((2, WIDTH)))
        self._device.kernels.gather(self._device.put(ids), self._put(x), out, 2)
        return self._compare((out, x[ids]))

    def multimodal_merge(self) -> str:
        device, (cache, x) = self._device, random_bfloat16(self._rng, 2, 3, WIDTH)
        device.kernels.multimodal_merge(*self._merge(cache), out := self._put(x, "float32"), 1, 3)
        return self._compare((out, np.stack([cache[2], x[1], cache[0]])))

    def add_deepstack(self) -> str:
        (*features, x), kernels = random_bfloat16(self._rng, 3, 3, WIDTH), self._device.kernels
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
            random_bfloat16(self._rng, 2, 5, WIDTH),
            random_bfloat16(self._rng, WIDTH),
        )
        inputs = (self._put(x, "float32"), self._put(delta), self._put(weight, "bfloat16"))
        self._device.kernels.rms_norm(*inputs, 1e-6, out := self._put(0 * x), 5)
        return self._compare((out, rms_norm(x + delta, weight)))

    def fold_norm(self) -> str:
        """After a matmul, and before one that leaves the values as they are."""
        (x, residual), weight = (
            random_bfloat16(self._rng, 2, 5, WIDTH),
            random_bfloat16(self._rng, WIDTH),
        )
        kernels, same = self._device.kernels, np.eye(WIDTH)
        inputs = (self._put(residual, "float32"), self._put(0 * x), self._put(weight, "bfloat16"))
        norm = DeferredNorm(*inputs, 1e-6, self._put(0 * x))._replace(
            matmul=DeferredMatmul(self._put(x), self._matrix(same)),
            squares=self._device.zeros([5, -(-WIDTH // SQUARES_COLUMNS)], "float32"),
        )
        scales, twice = kernels.fold_norm(norm, 5), self._matrix(np.vstack([same, same]))
        halves, out = self._put(np.zeros((5, 2 * WIDTH))), self._put(0 * x)
        kernels.gated_matmul(norm.out, twice, None, SWIGLU, halves, out, 5, scales=scales)
        normed = rms_norm(residual + x, weight)
        return self._compare((out, silu(normed) * normed))

    def norm_in_place(self) -> str:
        x, weight = random_bfloat16(self._rng, 5, WIDTH), random_bfloat16(self._rng, WIDTH)
        out = self._put(x)
        self._device.kernels.norm_in_place(out, self._put(weight, "bfloat16"), 1e-6, 5)
        return self._compare((out, rms_norm(x, weight)))

    def sum_rms_norms(self) -> str:
        (x, y), (a, b) = (random_bfloat16(self._rng, 2, *shape) for shape in ([5, WIDTH], [WIDTH]))
        weights = (self._put(a, "bfloat16"), self._put(b, "bfloat16"))
        self._device.kernels.sum_rms_norms(out := self._put(x), self._put(y), weights, 1e-6, 5)
        return self._compare((out, rms_norm(x, a) + rms_norm(y, b)))

    def add_normed(self) -> str:
        (x, delta), weight = (
            random_bfloat16(self._rng, 2, 5, WIDTH),
            random_bfloat16(self._rng, WIDTH),
        )
        inputs = (self._put(x, "float32"), self._put(delta), self._put(weight, "bfloat16"))
        self._device.kernels.add_normed(*inputs, 1e-6, out := self._put(0 * x), 5)
        return self._compare((out, x + rms_norm(delta, weight)))

    def gate_layer_input(self) -> str:
        """Of a model with one layer and three token ids."""
        (gates, table, projected), ids = (
            random_bfloat16(self._rng, 3, 3, WIDTH),
            np.array([2, 0, 1], np.int32),
        )
        weight, given = random_bfloat16(self._rng, WIDTH), self._device.put(ids)
        norm = self._put(weight, "bfloat16")
        inputs = LayerInputs(self._put(table, "bfloat16"), 2, self._put(projected), norm, 1e-6)
        self._device.kernels.gate_layer_input(out := self._put(gates), SWIGLU, 0, given, inputs, 3)
        summed = rms_norm(projected, weight) + 2 * table[ids]
        return self._compare((out, silu(gates) * summed / 2**0.5))

    def keep_clusters(self) -> str:
        scores = self._put(np.array([[1.0, 3, 2]]), "float32")
        logits, clusters = self._put(np.ones((1, 4)), "float32"), np.array([2, 0, 1, 0], np.int32)
        self._device.kernels.keep_clusters(scores, 2, self._device.put(clusters), logits, 1)
        require(self._get(logits).tolist() == [[1, -np.inf] * 2], "it kept the wrong tokens")
        return "only the best clusters' tokens are kept"

    def soft_cap(self) -> str:
        logits = random_bfloat16(self._rng, 3, WIDTH)
        cap = float(logits.std())
        self._device.kernels.soft_cap(out := self._put(logits, "float32"), cap, 3)
        return self._compare((out, cap * np.tanh(logits / cap)))

    def matmul(self) -> str:
        weight, results = random_bfloat16(self._rng, 512, WIDTH), []
        for tokens in (3, 100):  # on a GPU, our kernel and cuBLASLt
            x, out = random_bfloat16(self._rng, tokens, WIDTH), self._put(np.zeros((tokens, 512)))
            self._device.kernels.matmul(self._put(x), self._matrix(weight), None, out, tokens)
            results.append((out, x @ weight.T))
        return self._compare(*results)

    def round_weight(self) -> str:
        weight, texts = random_bfloat16(self._rng, 16, WIDTH), []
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
        weight = random_bfloat16(self._rng, 16, WIDTH)
        out = self._put(np.zeros((2, WIDTH)), "float32")
        self._device.kernels.measure_columns(self._put(weight, "bfloat16"), out)
        return self._compare((out, np.stack([(weight**2).sum(0), abs(weight).max(0)])))

    def pack_weight(self) -> str:
        """The layout is the back end's own, so a product with the identity reads it back."""
        return self._compare(*(self._product(format, np.eye(WIDTH)) for format in _FORMATS))

    def quant_gemm(self) -> str:
        # FP8 holds these inputs, so it does not matter whether a GPU rounds them to it.
        inputs = [self._rng.integers(-8, 9, (tokens, WIDTH)) / 4 for tokens in (1, 100)]
        return self._compare(*(self._product(format, x) for format in _FORMATS for x in inputs))

    def norm_quant_gemm(self) -> str:
        """Inputs that are all equally large are normed to their signs, which FP8 holds."""
        signs, weight = self._rng.choice([-1.0, 1.0], (100, WIDTH)), np.ones(WIDTH)
        inputs = (self._put(3 * signs, "float32"), None, self._put(weight, "bfloat16"))
        norm = DeferredNorm(*inputs, 1e-6, self._put(0 * signs))
        return self._compare(self._product(QuantFormat("fp8"), signs, norm))

    def swiglu(self) -> str:
        gate, up = random_bfloat16(self._rng, 2, 3, WIDTH)
        self._device.kernels.swiglu(self._put(np.hstack([gate, up])), out := self._put(0 * up), 3)
        return self._compare((out, silu(gate) * up))

    def cast_weight(self) -> str:
        values, kernels = random_bfloat16(self._rng, WIDTH, 3), self._device.kernels
        source, out = self._put(values, "float32"), self._put(0 * values.T, "bfloat16")
        flag = self._put(np.zeros(1), "float32")
        kernels.cast_weight(kernels.address_of(source), "F32", (1, 3), out, flag)
        return self._compare((out, values.T))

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
        shape = MatrixShape(format, 512, WIDTH)
        if format.element == "bfloat16":
            values = random_bfloat16(self._rng, shape.rows, WIDTH)
            plain = PlainWeight(self._put(values, "bfloat16"))
        else:
            matrix = quant_reference.random_matrix(self._rng, format, shape.rows, WIDTH)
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
