"""Checks the gated delta rule against NumPy, on a prompt and a decode step after it."""

from dataclasses import dataclass

import numpy as np

from tandem.commands.doctor.reference import Floats, random_bfloat16, require, rms_norm, silu
from tandem.engine.batch_limits import BatchLimits
from tandem.engine.runner.input_batch import allocate_batch
from tandem.engine.scheduler.output import RowStatus
from tandem.models.specs.gated_delta import GatedDeltaSpec
from tandem.ops.backend import Backend
from tandem.ops.batch import SETTINGS, BoundBatch, StepShape
from tandem.ops.device import Device
from tandem.ops.gated_delta import GatedDeltaWeights, scratch_bytes
from tandem.ops.layer_cache import StateCache
from tandem.ops.tensor import DType, Tensor, rows_as_float32

_SPEC = GatedDeltaSpec(2, 4, key_size=128, value_size=128, conv_size=4, eps=1e-6)
_PROMPT, _PAGE_BYTES = 70, 4096


@dataclass(frozen=True)
class DeltaRule:
    """A layer's small weights, and what it computes between its projections."""

    spec: GatedDeltaSpec
    conv: Floats  # [channels, conv_size]
    a_log: Floats
    dt_bias: Floats
    norm: Floats

    @classmethod
    def random(cls, spec: GatedDeltaSpec, rng: np.random.Generator) -> "DeltaRule":
        """Its heads range from a long memory to a short one."""
        channels, heads = sum(spec.projections[x] for x in "qkv"), spec.value_heads
        conv = random_bfloat16(rng, channels, spec.conv_size, scale=0.5)
        norm = 1 + random_bfloat16(rng, spec.value_size, scale=0.2)
        return cls(spec, conv, np.linspace(-5, 0, heads), random_bfloat16(rng, heads), norm)

    def upload(self, device: Device) -> GatedDeltaWeights:
        a_log, dt_bias, norm = (
            _put(device, x, "float32") for x in (self.a_log, self.dt_bias, self.norm)
        )
        conv = _put(device, self.conv[:, None], "bfloat16")
        return GatedDeltaWeights(conv, a_log, dt_bias, norm, self.spec.eps)

    def __call__(self, projected: Floats) -> Floats:
        """In float64, for one row's tokens from position 0 on."""
        spec, tokens, channels = self.spec, len(projected), len(self.conv)
        x = projected.astype(np.float64)
        padded = np.pad(x[:, :channels], ((spec.conv_size - 1, 0), (0, 0)))
        taps = (padded[i : i + tokens] * self.conv[:, i] for i in range(spec.conv_size))
        x[:, :channels] = silu(np.sum(list(taps), 0))
        q, k, v, z, b, a = np.split(x, np.cumsum(list(spec.projections.values()))[:-1], 1)
        q, k = self._unit_vectors(q) / np.sqrt(spec.key_size), self._unit_vectors(k)
        v, z = (part.reshape(tokens, spec.value_heads, -1) for part in (v, z))
        beta = 1 / (1 + np.exp(-b))
        decay = np.exp(-np.exp(self.a_log) * np.logaddexp(0, a + self.dt_bias))
        state, out = np.zeros((spec.value_heads, spec.value_size, spec.key_size)), np.empty_like(v)
        for t in range(tokens):
            state *= decay[t, :, None, None]
            error = v[t, :, :, None] - state @ k[t, :, :, None]
            state += beta[t, :, None, None] * error * k[t, :, None]
            out[t] = (state @ q[t, :, :, None])[..., 0]
        return (rms_norm(out, self.norm) * silu(z)).reshape(tokens, -1)

    def _unit_vectors(self, x: Floats) -> Floats:
        """[tokens, value_heads, key_size]"""
        heads = x.reshape(len(x), self.spec.key_heads, -1)
        heads = heads / np.sqrt(np.sum(heads**2, -1, keepdims=True) + 1e-6)
        return heads.repeat(self.spec.value_heads // self.spec.key_heads, 1)


def check_gated_delta(backend: Backend) -> str:
    device, rng = backend.open(threads=2), np.random.default_rng(0)
    rule = DeltaRule.random(_SPEC, rng)
    weights = rule.upload(device)
    projected = random_bfloat16(rng, _PROMPT + 1, sum(_SPEC.projections.values()))
    expected = rule(projected)
    bound, cache = _one_row(device)
    scratch_size = scratch_bytes(_SPEC.key_heads, _SPEC.value_heads, _SPEC.key_size, _PROMPT)
    scratch, outputs = device.zeros([scratch_size], "uint8"), []
    for begin, end in ((0, _PROMPT), (_PROMPT, _PROMPT + 1)):
        count = end - begin
        inputs = _put(device, projected[begin:end], device.activations)
        out = device.zeros([count, expected.shape[1]], device.activations)
        device.write(bound.batch.computed, np.array([begin], np.int32))
        device.write(bound.batch.length, np.array([end], np.int32))
        device.write(bound.buffers.entries, np.array([0, count], np.int32))
        device.kernels.pack(bound, 1, count)
        shape = StepShape(entries=1, decodes=int(count == 1), sampled=1, tokens=count)
        device.kernels.gated_delta(bound, inputs, None, weights, cache, out, shape, scratch)
        [data] = device.download([out])()
        outputs.append(rows_as_float32(out, data, np.arange(count)))
    differences = np.linalg.norm(np.concatenate(outputs) - expected, axis=1)
    error = np.max(differences / np.linalg.norm(expected, axis=1))
    text = f"differs from NumPy by {error:.1e} of a row's length"
    require(error < (3e-2 if device.name == "cuda" else 1e-4), text)
    return text


def _one_row(device: Device) -> tuple[BoundBatch, StateCache]:
    """A batch with one running row, whose state fills a pool."""
    state, max_length = _SPEC.cache_spec(), _PROMPT + 2
    head_bytes = state.head_bytes + state.token_bytes
    blocks = -(-head_bytes // _PAGE_BYTES)
    pool = device.zeros([1, blocks, 1, state.heads, _PAGE_BYTES], "uint8")
    bound = allocate_batch(device, BatchLimits(1, max_length, _PROMPT, 16, state_blocks=blocks))
    settings = np.zeros(1, SETTINGS)
    settings["max_length"] = max_length
    device.write(bound.batch.settings, settings.view(np.uint8))
    device.write(bound.batch.status, np.array([RowStatus.RUNNING], np.int32))
    device.write(bound.batch.state_blocks, np.arange(blocks, dtype=np.int32))
    return bound, StateCache(pool, 0, state.heads, head_bytes)


def _put(device: Device, values: Floats, dtype: DType) -> Tensor:
    bits = values.astype(np.float32).view(np.uint32)
    tensor = device.zeros(values.shape, dtype)
    device.write(tensor, (bits >> 16).astype(np.uint16) if dtype == "bfloat16" else bits)
    return tensor
