"""One step on the device, from a plan to its output."""

from bisect import bisect_left
from collections.abc import Callable
from functools import partial
from itertools import product

import numpy as np

from tandem.core.plan import Plan, StepOutput
from tandem.engine.input_batch import BatchWriter
from tandem.engine.kv_pool import KVPool
from tandem.engine.proposer import Proposer
from tandem.models.decoder import Decoder
from tandem.ops.batch import BoundBatch, StepShape
from tandem.ops.device import Device

_EMPTY_PLAN = Plan(starts=(), clear_free_list=False, refill=(), entries=(), decodes=0, sampled=0)


class Runner:
    """Owns the model and every buffer of a step. Nothing is allocated once it runs."""

    def __init__(
        self, device: Device, model: Decoder, bound: BoundBatch, proposer: Proposer | None
    ) -> None:
        self.bound = bound
        self.model = model
        self.proposer = proposer
        self.shape = StepShape(0, 0, 0, 0)  # of the last step launched
        self._device = device
        self._rows, slots = bound.batch.length.shape[0], bound.buffers.sampled.shape[0]
        self._by_width = {
            width: device.kernels.bind(bound.batch, bound.buffers, bound.block_size, width)
            for width in range(1, bound.width + 1)
        }
        self._writer = BatchWriter(device, bound)
        self._hidden = device.zeros([slots, model.x.normed.shape[1]], device.activations)
        self._logits = device.zeros([slots, model.vocab_size], "float32")
        self._scores = device.zeros([slots, model.vocab_size], "float32")  # after penalties
        self._graph_sizes: list[int] = []
        self._graphs: dict[tuple[int, int], Callable[[], None]] = {}  # by size and width

    def warm_up(self, pool: KVPool) -> None:
        """Runs the largest step with no row in it, so that libraries take the memory they need."""
        rows, tokens = self._rows, self.bound.buffers.token_ids.shape[0]
        self._writer.apply(_EMPTY_PLAN, rows)
        self._run(pool, self.bound, StepShape(rows, rows // 2, rows, tokens))
        self._device.synchronize()

    def record_graphs(self, pool: KVPool) -> None:
        """Decode steps then replay the smallest graph that is large enough, if one is."""
        rows = self._rows
        self._graph_sizes = self._device.graph_sizes(rows)
        self._writer.apply(_EMPTY_PLAN, rows)
        for size, (width, bound) in product(self._graph_sizes, self._by_width.items()):
            step = partial(self._run, pool, bound, StepShape(size, size, size, size * width))
            self._graphs[size, width] = self._device.record(step)
        self._device.synchronize()

    def launch(self, pool: KVPool, plan: Plan) -> Callable[[], StepOutput]:
        """Starts a step. The result waits for its output."""
        entries, width = len(plan.entries), plan.width
        if plan.decodes == entries and self._graphs and entries <= self._graph_sizes[-1]:
            size = self._graph_sizes[bisect_left(self._graph_sizes, entries)]
            self.shape = StepShape(size, size, size, size * width)
            self._writer.apply(plan, size)
            self._graphs[size, width]()
        else:
            tokens = sum(count for _, count in plan.entries)
            self.shape = StepShape(entries, plan.decodes, plan.sampled, tokens)
            self._writer.apply(plan, entries)
            self._run(pool, self._by_width[width], self.shape)
        buffers, slots = self.bound.buffers, entries * width
        download = self._device.download([buffers.reports, buffers.sampled, buffers.logprobs])

        def wait() -> StepOutput:
            reports, tokens, logprobs = download()
            return StepOutput(
                reports.view(np.int32).reshape(buffers.reports.shape)[:entries].tolist(),
                tokens.view(np.int32)[:slots].reshape(-1, width).tolist(),
                logprobs.view(np.float32)[:slots].reshape(-1, width).tolist(),
            )

        return wait

    def _run(self, pool: KVPool, bound: BoundBatch, shape: StepShape) -> None:
        kernels, proposer = self._device.kernels, self.proposer
        if proposer and shape.decodes and bound.width > 1:
            proposer.propose(bound, pool, shape.decodes)
        kernels.pack(bound, shape.entries, shape.tokens)
        hidden = self.model(bound, pool.tensor, shape)
        if shape.sampled:
            slots = shape.sampled * bound.width
            kernels.gather(bound.buffers.slot_tokens, hidden, self._hidden, slots)
            self.model.lm_head(self._hidden, self._logits, slots)
            kernels.penalize(bound, self._logits, self._scores, shape.sampled)
            kernels.sample(bound, self._logits, self._scores, shape.sampled)
        kernels.verify(bound, shape.entries)
        kernels.stop(bound, shape.entries)
        kernels.update(bound, shape.entries)
        kernels.step(bound, shape.entries)
        if proposer:
            proposer.observe(bound, pool, hidden, shape.tokens)
