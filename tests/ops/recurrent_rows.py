"""Runs `gated_delta` on rows whose states lie scattered over a pool of garbage."""

from dataclasses import dataclass

import numpy as np

from tandem.commands.doctor.recurrent_checks import DeltaRule
from tandem.engine.batch_limits import BatchLimits
from tandem.engine.runner.input_batch import allocate_batch
from tandem.engine.scheduler.output import RowStatus
from tandem.ops.batch import SETTINGS, SNAPSHOTS, StepShape
from tandem.ops.gated_delta import scratch_bytes
from tandem.ops.layer_cache import StateCache
from tests.ops.harness import normal

POOL_LAYERS, PLANES, RECURRENT_LAYERS = 3, 2, 2
MAX_TOKENS = 2048


@dataclass
class Run:
    """One entry of a step. The last `tentative` of its tokens may be rejected."""

    row: int
    begin: int
    inputs: np.ndarray  # [tokens, projections]
    tentative: int = 0
    snapshots: tuple = (0, 0)
    status: RowStatus = RowStatus.RUNNING


class RecurrentRows:
    def __init__(self, harness, rng, spec, rows, width=1, pool_heads=1, page=2048, padding=48):
        self.harness, self.rng, self.spec, self.rows = harness, rng, spec, rows
        self.rule = DeltaRule.random(spec, rng)
        self.weights = self.rule.upload(harness.device)
        self.has_own_gates = spec.value_heads % 4 != 0
        state = spec.cache_spec()
        head_bytes = state.head_bytes + width * state.token_bytes
        run_bytes = RECURRENT_LAYERS * head_bytes * state.heads // pool_heads
        blocks = -(-run_bytes // (POOL_LAYERS * PLANES * page))
        self.tables = rng.permutation(rows * (1 + SNAPSHOTS) * blocks).reshape(rows, -1, blocks)
        shape = (POOL_LAYERS, self.tables.size, PLANES, pool_heads, page + padding)
        self.pool = harness.put(rng.integers(0, 256, shape, np.uint8), "uint8")
        self.caches = [
            StateCache(self.pool, layer, state.heads, head_bytes)
            for layer in range(RECURRENT_LAYERS)
        ]
        limits = BatchLimits(rows + 1, MAX_TOKENS, MAX_TOKENS, 16, width, state_blocks=blocks)
        self.bound = allocate_batch(harness.device, limits)
        settings = np.zeros(rows, SETTINGS)
        settings["max_length"] = MAX_TOKENS
        harness.device.write(self.bound.batch.settings, settings.view(np.uint8))
        harness.set(self.bound.batch.state_blocks, self.tables)

    def inputs(self, tokens):
        return normal(self.rng, tokens, sum(self.spec.projections.values()))

    def state(self, row, copy=0):
        """The bytes of its blocks."""
        return self.harness.get(self.pool)[:, self.tables[row, copy]]

    def set_state(self, row, data):
        pool = self.harness.get(self.pool).copy()
        pool[:, self.tables[row, 0]] = data
        self.harness.set(self.pool, pool)

    def step(self, runs, decodes=0, layer=1):
        """Returns the outputs of each run that is running. A padding entry follows them."""
        harness, spec, entries = self.harness, self.spec, len(runs) + 1
        running = [run.inputs for run in runs if run.status == RowStatus.RUNNING]
        inputs = np.concatenate([*running, np.full((3, runs[0].inputs.shape[1]), np.nan)])
        tokens, gates = len(inputs), None
        if self.has_own_gates:
            inputs, gates = np.split(inputs, [-2 * spec.value_heads], 1)
            gates = harness.put(gates, "float32")
        size = scratch_bytes(spec.key_heads, spec.value_heads, spec.key_size, tokens)
        scratch = harness.put(np.full(size, 255), "uint8")
        projected, out = harness.put(inputs), harness.poisoned(tokens, spec.projections["v"])
        self.pack(runs, tokens)
        shape = StepShape(entries, decodes, entries, tokens)
        harness.kernels.gated_delta(
            self.bound, projected, gates, self.weights, self.caches[layer], out, shape, scratch
        )
        return np.split(harness.get(out), np.cumsum([len(x) for x in running]))[:-1]

    def pack(self, runs, tokens):
        batch = self.bound.batch
        computed, length, drafts, status = np.zeros((4, self.rows), np.int32)
        snapshots = np.zeros((self.rows, SNAPSHOTS), np.int32)
        for run in runs:
            computed[run.row], status[run.row] = run.begin, run.status
            length[run.row] = run.begin + len(run.inputs) - run.tentative + 1
            drafts[run.row], snapshots[run.row] = max(run.tentative - 1, 0), run.snapshots
        self.harness.set(batch.computed, computed)
        self.harness.set(batch.length, length)
        self.harness.set(batch.num_drafts, drafts)
        self.harness.set(batch.status, status)
        self.harness.set(batch.snapshot_positions, snapshots)
        entries = [(run.row, len(run.inputs)) for run in runs]
        self.harness.set(self.bound.buffers.entries, [*entries, (-1, 0)])
        self.harness.kernels.pack(self.bound, len(runs) + 1, tokens)
