"""Runs one step on the device, from a `SchedulerOutput` to a `ModelRunnerOutput`."""

from bisect import bisect_left
from collections.abc import Callable
from functools import partial
from itertools import product

import numpy as np

from tandem.engine.kv_cache.kv_pool import KVPool
from tandem.engine.runner.adapter_store import AdapterStore
from tandem.engine.runner.encoder import Encoder
from tandem.engine.runner.input_batch import BatchWriter
from tandem.engine.runner.logprobs import LogprobsComputer, PendingScores, PendingTops
from tandem.engine.runner.masks import Masks, MaskWriter
from tandem.engine.scheduler.output import ModelRunnerOutput, SchedulerOutput
from tandem.engine.spec_decode.proposer import Proposer
from tandem.models.decoder import Decoder
from tandem.models.loader.model_weights import ModelWeights
from tandem.ops.batch import BoundBatch, SharedShape, StepShape
from tandem.ops.device import Device

_EMPTY_STEP = SchedulerOutput(
    starts=(), clear_free_list=False, refill=(), entries=(), decodes=0, sampled=0
)
_WARMED_TOKENS = range(17, 2048, 24)  # odd, since multiples of 8 get kernels of their own

Drafts = dict[int, list[int]]  # by entry
_GraphKey = tuple[int, int, bool]  # its size, its width, and whether it applies adapters


class ModelRunner:
    """Owns the model and every buffer of a step. Nothing is allocated once it runs."""

    def __init__(
        self,
        device: Device,
        model: Decoder,
        bound: BoundBatch,
        proposer: Proposer | None,
        encoder: Encoder | None,
        weights: ModelWeights,
    ) -> None:
        self.bound = bound
        self.model = model
        self.proposer = proposer
        self.encoder = encoder
        self.weights = weights
        self.adapters = AdapterStore(device, model.lora)
        # Whether each step leaves all its tokens' final states in the model's `normed` buffer.
        self.keeps_all_states = proposer is not None and proposer.needs_final_states
        self.shape = StepShape(0, 0, 0, 0)  # of the last step launched
        self._device = device
        self._rows, slots = bound.batch.length.shape[0], bound.buffers.sampled.shape[0]
        self._by_width = {
            width: device.kernels.bind(bound.batch, bound.buffers, bound.block_size, width)
            for width in range(1, bound.width + 1)
        }
        self._writer = BatchWriter(device, bound)
        self._hidden = device.zeros([slots, model.buffers.normed.shape[1]], device.activations)
        self._residual = device.zeros(self._hidden.shape, "float32")
        self._logits = device.zeros([slots, model.vocab_size], "float32")
        self._scores = device.zeros([slots, model.vocab_size], "float32")  # after penalties
        self.masks = MaskWriter(device, slots, model.vocab_size)
        tokens = bound.buffers.token_ids.shape[0]
        self._logprobs = LogprobsComputer(device, model.lm_head, self._hidden, self._logits, tokens)
        self._prompt_scores: PendingScores = dict  # of the step that is being launched
        self._graph_sizes: list[int] = []
        self._graphs: dict[_GraphKey, Callable[[], None]] = {}
        self._forward_graphs: dict[_GraphKey, Callable[[], None]] = {}  # up to the logits
        # Attention groups must all launch the same graph, whichever of them has adapters.
        self._always_adapts = bool(model.lora and device.kernels.data_group)

    def warm_up(self, pool: KVPool) -> None:
        """Runs the largest step with no row in it, so that libraries take the memory they need."""
        rows, tokens = self._rows, self.bound.buffers.token_ids.shape[0]
        self._writer.apply(_EMPTY_STEP, rows)
        for has_adapters in self._adapter_variants():
            shape = StepShape(rows, rows // 2, rows, tokens, has_adapters=has_adapters)
            self._run(pool, self.bound, shape)
        self._device.synchronize()

    def load_kernels(self, pool: KVPool) -> None:
        """Runs empty steps of many sizes. cuBLASLt picks a kernel by the number of tokens, and CUDA
        loads each at its first use, which waits for the running step and delays its tokens."""
        self._writer.apply(_EMPTY_STEP, self._rows)
        for number, tokens in enumerate(_WARMED_TOKENS):
            if tokens <= self.bound.buffers.token_ids.shape[0]:
                entries = min(_WARMED_TOKENS.start + 4 * number, self._rows, tokens)
                self._run(pool, self._by_width[1], StepShape(entries, 0, entries, tokens))
        self._device.synchronize()

    def record_graphs(self, pool: KVPool) -> None:
        """Decode steps then replay the smallest graph that is large enough, if one is. Those
        for grammars are recorded now too, since a capture would stall every stream."""
        rows, record = self._rows, self._device.record
        self._graph_sizes = self._device.graph_sizes(rows)
        self._writer.apply(_EMPTY_STEP, rows)
        for key in product(self._graph_sizes, self._by_width, self._adapter_variants()):
            arguments = (pool, self._by_width[key[1]], _graph_shape(*key), _EMPTY_STEP)
            self._graphs[key] = record(partial(self._run, *arguments))
            self._forward_graphs[key] = record(partial(self._forward, *arguments))
        self._device.synchronize()

    def _adapter_variants(self) -> list[bool]:
        return sorted({self._always_adapts, bool(self.model.lora)})

    def launch(self, pool: KVPool, step: SchedulerOutput) -> Callable[[], ModelRunnerOutput]:
        """Starts a step that needs no mask. The result waits for its output."""
        if size := self._write_step(pool, step):
            self._graphs[size, step.width, self.shape.has_adapters]()
        else:
            self._run(pool, self._by_width[step.width], self.shape, step)
        return self._download_output(step)

    def launch_to_logits(self, pool: KVPool, step: SchedulerOutput) -> Callable[[], Drafts]:
        """Starts a step that `launch_rest` will end. The result waits only for the drafts, and
        gives those of the guided entries."""
        size, bound = self._write_step(pool, step), self._by_width[step.width]
        self._draft_and_pack(pool, bound, self.shape)
        wait = self._download_drafts(step)
        if size:
            self._forward_graphs[size, step.width, self.shape.has_adapters]()
        else:
            self._forward(pool, bound, self.shape, step)
        return wait

    def _download_drafts(self, step: SchedulerOutput) -> Callable[[], Drafts]:
        if step.width == 1:
            return lambda: {entry: [] for entry in step.guided}
        download = self._device.download([self.bound.buffers.offsets, self.bound.buffers.token_ids])

        def wait() -> Drafts:
            offsets, ids = (array.view(np.int32) for array in download())
            return {
                e: ids[offsets[e] + 1 : offsets[e + 1]].tolist() if e < step.decodes else []
                for e in step.guided
            }

        return wait

    def launch_rest(
        self, pool: KVPool, step: SchedulerOutput, masks: Masks
    ) -> Callable[[], ModelRunnerOutput]:
        """Ends the step that `launch_to_logits` began. A slot with no mask gives no token."""
        bound = self._by_width[step.width]
        self.masks.write(bound, masks)
        self._sample_and_update(pool, bound, self.shape)
        return self._download_output(step)

    def _write_step(self, pool: KVPool, step: SchedulerOutput) -> int:
        """Writes the step to the device. Returns the size of the graph for it, or 0."""
        entries, size = len(step.entries), self._choose_graph(step)
        adapts = step.has_adapters or self._always_adapts
        if size:
            self.shape = _graph_shape(size, step.width, adapts)
        else:
            tokens = sum(count for _, count in step.entries)
            inputs = step.encoder_inputs
            merge = self.encoder(inputs, entries) if self.encoder and inputs else None
            sizes = (entries, step.decodes, step.sampled, tokens)
            self.shape = StepShape(*sizes, merge, step.shared, adapts, step.chunks)
        self.adapters.load(step.adapter_loads)
        self._writer.apply(step, size or entries)
        for state in (start.state for start in step.starts):
            if state and state.source:
                pool.copy_within(state.source, state.running)
        self._prompt_scores = dict
        return size

    def _choose_graph(self, step: SchedulerOutput) -> int:
        """Its size, or 0 for none. All attention groups choose the same."""
        shared, sizes = step.shared, self._graph_sizes
        decodes = shared.decodes if shared else step.decodes
        has_prompts = shared.has_prompts if shared else step.decodes < len(step.entries)
        if has_prompts or not sizes or decodes > sizes[-1]:
            return 0
        return sizes[bisect_left(sizes, decodes)]

    def _run(
        self, pool: KVPool, bound: BoundBatch, shape: StepShape, step: SchedulerOutput = _EMPTY_STEP
    ) -> None:
        self._draft_and_pack(pool, bound, shape)
        self._forward(pool, bound, shape, step)
        self._sample_and_update(pool, bound, shape)

    def _draft_and_pack(self, pool: KVPool, bound: BoundBatch, shape: StepShape) -> None:
        if self.proposer and bound.width > 1:
            decodes = shape.shared and shape.shared.decodes
            shared = (
                SharedShape(decodes, decodes) if decodes else None
            )  # a draft is one token a row
            if shape.decodes:
                self.proposer.propose(bound, pool, StepShape.for_drafts(shape.decodes, shared))
            elif shared:
                self.proposer.run_experts(bound.width - 1, shared)
        self._device.kernels.pack(bound, shape.entries, shape.tokens)

    def _forward(
        self, pool: KVPool, bound: BoundBatch, shape: StepShape, step: SchedulerOutput
    ) -> None:
        if self.model.lora:
            self.model.lora.begin_step(bound, shape)
        slots = shape.sampled * bound.width
        needs_all_states = self.keeps_all_states or step.prompt_logprobs
        if not needs_all_states and self.model.can_run_for_slots(bound, shape):
            self.model.run_for_slots(bound, pool.caches, shape, self._residual, self._hidden)
        else:
            hidden = self.model(bound, pool.caches, shape)
            if step.prompt_logprobs:
                self._prompt_scores = self._logprobs.launch_prompt_logprobs(bound, step, hidden)
            if slots:
                self._device.kernels.gather(bound.buffers.slot_tokens, hidden, self._hidden, slots)
        if slots:
            self.model.lm_head(self._hidden, self._logits, slots)

    def _sample_and_update(self, pool: KVPool, bound: BoundBatch, shape: StepShape) -> None:
        kernels = self._device.kernels
        if shape.sampled:
            kernels.sample(bound, self._logits, self._scores, shape.sampled, self.masks.table)
        kernels.advance(bound, shape.entries)
        if self.proposer:
            self.proposer.observe(bound, pool, self.model.buffers.normed, shape.tokens)

    def _download_output(self, step: SchedulerOutput) -> Callable[[], ModelRunnerOutput]:
        buffers, entries, width = self.bound.buffers, len(step.entries), step.width
        top_scores: PendingTops = dict
        if step.top_logprobs:
            top_scores = self._logprobs.launch_top_logprobs(self.bound, step)
        prompt_scores = self._prompt_scores
        download = self._device.download([buffers.reports, buffers.sampled, buffers.logprobs])

        def wait() -> ModelRunnerOutput:
            reports, tokens, logprobs = download()
            return ModelRunnerOutput(
                reports.view(np.int32).reshape(buffers.reports.shape)[:entries].tolist(),
                tokens.view(np.int32)[: entries * width].reshape(-1, width).tolist(),
                logprobs.view(np.float32)[: entries * width].reshape(-1, width).tolist(),
                top_scores(),
                prompt_scores(),
            )

        return wait


def _graph_shape(size: int, width: int, has_adapters: bool) -> StepShape:
    return StepShape(size, size, size, size * width, has_adapters=has_adapters)
