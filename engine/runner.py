"""One step on the device, from a plan to its output."""

from bisect import bisect_left
from collections.abc import Callable
from functools import partial

import numpy as np

from tandem.core.plan import Plan, StepOutput
from tandem.engine.input_batch import BatchWriter, allocate_batch
from tandem.engine.kv_pool import KVPool
from tandem.engine.scheduler import BatchLimits
from tandem.models.architecture import Architecture
from tandem.models.checkpoint import WeightSource
from tandem.models.decoder import Decoder
from tandem.ops.batch import StepShape
from tandem.ops.device import Device

_EMPTY_PLAN = Plan(starts=(), clear_free_list=False, refill=(), entries=(), decodes=0, sampled=0)


class Runner:
    """Owns the model and every buffer of a step. Nothing is allocated once it runs."""

    def __init__(
        self, device: Device, architecture: Architecture, source: WeightSource, limits: BatchLimits
    ) -> None:
        config, slots = architecture.config, limits.max_rows * limits.width
        self.bound = allocate_batch(device, limits)
        self._device = device
        self._limits = limits
        self._writer = BatchWriter(device, self.bound)
        self._model = Decoder(device, architecture, source, limits.max_tokens)
        self._hidden = device.zeros([slots, config.hidden_size], device.activations)
        self._logits = device.zeros([slots, config.vocab_size], "float32")
        self._scores = device.zeros([slots, config.vocab_size], "float32")  # after penalties
        self._graph_sizes: list[int] = []
        self._graphs: dict[int, Callable[[], None]] = {}

    def warm_up(self, pool: KVPool) -> None:
        """Runs the largest step with no row in it, so that libraries take the memory they need."""
        rows = self._limits.max_rows
        self._writer.apply(_EMPTY_PLAN, rows)
        self._run(pool, StepShape(rows, rows // 2, rows, self._limits.max_tokens))
        self._device.synchronize()

    def record_graphs(self, pool: KVPool) -> None:
        """Decode steps then replay the smallest graph that is large enough."""
        rows = self._limits.max_rows
        sizes = [1, 2, 4, *range(8, 256, 8), *range(256, rows, 32)]
        self._graph_sizes = [size for size in sizes if size < rows] + [rows]
        self._writer.apply(_EMPTY_PLAN, rows)
        for size in self._graph_sizes:
            shape = StepShape(size, size, size, size * self._limits.width)
            self._graphs[size] = self._device.record(partial(self._run, pool, shape))
        self._device.synchronize()

    def launch(self, pool: KVPool, plan: Plan) -> Callable[[], StepOutput]:
        """Starts a step. The result waits for its output."""
        entries = len(plan.entries)
        if plan.decodes == entries and self._graphs:
            size = self._graph_sizes[bisect_left(self._graph_sizes, entries)]
            self._writer.apply(plan, size)
            self._graphs[size]()
        else:
            tokens = sum(count for _, count in plan.entries)
            self._writer.apply(plan, entries)
            self._run(pool, StepShape(entries, plan.decodes, plan.sampled, tokens))
        buffers, width = self.bound.buffers, self.bound.width
        download = self._device.download([buffers.reports, buffers.sampled, buffers.logprobs])

        def wait() -> StepOutput:
            reports, tokens, logprobs = download()
            return StepOutput(
                reports.view(np.int32).reshape(-1, 3)[:entries].tolist(),
                tokens.view(np.int32).reshape(-1, width)[:entries].tolist(),
                logprobs.view(np.float32).reshape(-1, width)[:entries].tolist(),
            )

        return wait

    def _run(self, pool: KVPool, shape: StepShape) -> None:
        kernels, bound = self._device.kernels, self.bound
        kernels.pack(bound, shape.entries, shape.tokens)
        hidden = self._model(bound, pool.tensor, shape)
        if shape.sampled:
            slots = shape.sampled * bound.width
            kernels.gather(bound.buffers.slot_tokens, hidden, self._hidden, slots)
            self._model.lm_head(self._hidden, self._logits, slots)
            kernels.penalize(bound, self._logits, self._scores, shape.sampled)
            kernels.sample(bound, self._logits, self._scores, shape.sampled)
        kernels.verify(bound, shape.entries)
        kernels.stop(bound, shape.entries)
        kernels.update(bound, shape.entries)
        kernels.step(bound, shape.entries)
