"""Allocates the device's batch, and writes each `SchedulerOutput` into it."""

from collections.abc import Sequence
from itertools import chain

import numpy as np

from tandem.core.request import Request
from tandem.engine.batch_limits import BatchLimits
from tandem.engine.kv_cache.free_list import blocks_per_row
from tandem.engine.scheduler.output import RowStart, RowStatus, SchedulerOutput, StateStart
from tandem.ops.batch import SETTINGS, SNAPSHOTS, BoundBatch, InputBatch, StepBuffers
from tandem.ops.device import Device, HostArray
from tandem.ops.tensor import Tensor

_MIN_TEMPERATURE = 1e-5  # below this, sampling is greedy


def allocate_batch(device: Device, limits: BatchLimits) -> BoundBatch:
    rows, slots, tokens = limits.max_rows, limits.max_rows * limits.width, limits.max_tokens
    columns = sum(limits.table_parts)

    def ints(*shape: int) -> Tensor:
        return device.zeros(shape, "int32")

    batch = InputBatch(
        settings=device.zeros([rows, SETTINGS.itemsize], "uint8"),
        tokens=ints(rows, limits.max_length + limits.width),
        length=ints(rows),
        computed=ints(rows),
        num_drafts=ints(rows),
        status=ints(rows),
        block_table=ints(rows, limits.max_depth * columns),
        num_blocks=ints(rows),
        table_parts=device.put(np.array(limits.table_parts, np.int32)),
        state_blocks=ints(rows, 1 + SNAPSHOTS, max(limits.state_blocks, 1)),
        snapshot_positions=ints(rows, SNAPSHOTS),
        free_blocks=ints(rows * blocks_per_row(limits) + 1),
        free_head=ints(1),
        free_tail=ints(1),
    )
    buffers = StepBuffers(
        entries=ints(rows, 2),
        offsets=ints(rows + 1),
        token_ids=ints(tokens),
        token_rows=ints(tokens),
        positions=ints(tokens),
        coordinates=ints(tokens, 3),
        slot_tokens=ints(slots),
        sampled=ints(slots),
        logprobs=device.zeros([slots], "float32"),
        reports=ints(rows, 4),
    )
    return device.kernels.bind(batch, buffers, limits.block_size, limits.width)


class BatchWriter:
    """The only host code that writes to the batch. The writes queue up behind the last step."""

    def __init__(self, device: Device, bound: BoundBatch) -> None:
        self._device = device
        self._batch = bound.batch
        self._entries = bound.buffers.entries
        self._free_tail = 0
        self._table_parts = device.download([bound.batch.table_parts])()[0].view(np.int32).tolist()

    def apply(self, step: SchedulerOutput, padded_entries: int) -> None:
        for start in step.starts:
            self._start(start)
        if step.clear_free_list:
            self._free_tail = 0
            self._write(self._batch.free_head, 0, [0])
        if step.clear_free_list or step.refill:
            self._refill(step.refill)
        padding = ((-1, 0),) * (padded_entries - len(step.entries))
        self._device.write(self._entries, np.array(step.entries + padding, np.int32))

    def _start(self, start: RowStart) -> None:
        batch, row = self._batch, start.row
        settings = _settings(start.request)
        settings["adapter_slot"] = start.adapter_slot
        self._device.write(batch.settings, settings, row * SETTINGS.itemsize)
        self._write(batch.tokens, row * batch.tokens.shape[1], start.tokens)
        self._write_tables(row, start.blocks)
        self._write(batch.length, row, [len(start.tokens)])
        self._write(batch.computed, row, [start.computed])
        self._write(batch.num_drafts, row, [0])
        self._write(batch.status, row, [RowStatus.RUNNING])
        if start.state:
            self._write_state(row, start.state)

    def _write_tables(self, row: int, blocks: Sequence[int]) -> None:
        table, columns = self._batch.block_table, sum(self._table_parts)
        by_index, first = np.array(blocks, np.int32).reshape(-1, columns), 0
        self._write(self._batch.num_blocks, row, [len(by_index)])
        for parts in self._table_parts if blocks else ():
            offset = (row * columns + first) * (table.shape[1] // columns)
            self._device.write(table, by_index[:, first : first + parts].flatten(), 4 * offset)
            first += parts

    def _write_state(self, row: int, state: StateStart) -> None:
        copies = chain(state.running, *(blocks for _, blocks in state.snapshots))
        positions = [position for position, _ in state.snapshots] + [0] * SNAPSHOTS
        offset = row * (1 + SNAPSHOTS) * len(state.running)
        self._write(self._batch.state_blocks, offset, list(copies))
        self._write(self._batch.snapshot_positions, row * SNAPSHOTS, positions[:SNAPSHOTS])

    def _refill(self, blocks: Sequence[int]) -> None:
        ring = self._batch.free_blocks
        room = ring.shape[0] - self._free_tail
        self._write(ring, self._free_tail, blocks[:room])
        self._write(ring, 0, blocks[room:])
        self._free_tail = (self._free_tail + len(blocks)) % ring.shape[0]
        self._write(self._batch.free_tail, 0, [self._free_tail])

    def _write(self, tensor: Tensor, index: int, values: Sequence[int]) -> None:
        if values:
            self._device.write(tensor, np.array(values, np.int32), 4 * index)


def _settings(request: Request) -> HostArray:
    """A row's sampling parameters, as the kernels read them."""
    params = request.params
    settings = np.zeros(1, SETTINGS)
    row = settings[0]
    row["seed"] = request.seed
    row["prompt_length"] = request.prompt_length
    row["max_length"] = request.max_length
    row["min_tokens"] = params.min_tokens
    row["position_offset"] = request.position_offset
    row["temperature"] = params.temperature if params.temperature >= _MIN_TEMPERATURE else 0
    row["top_k"] = max(params.top_k, 0)
    row["top_p"] = params.top_p
    row["min_p"] = params.min_p
    row["top_n_sigma"] = params.top_n_sigma
    row["repetition_penalty"] = params.repetition_penalty
    row["frequency_penalty"] = params.frequency_penalty
    row["presence_penalty"] = params.presence_penalty
    row["penalized"] = bool(
        params.repetition_penalty != 1
        or params.frequency_penalty
        or params.presence_penalty
        or params.logit_bias
        or params.bad_token_sequences
        or params.min_tokens
        or request.grammar
    )
    row["guided"] = bool(request.grammar)
    row["reasoning"] = request.reasoning or -1
    row["num_end_tokens"] = len(request.end_tokens)
    row["end_tokens"][: len(request.end_tokens)] = request.end_tokens
    row["num_biases"] = len(params.logit_bias)
    row["bias_tokens"][: len(params.logit_bias)] = list(params.logit_bias)
    row["bias_values"][: len(params.logit_bias)] = list(params.logit_bias.values())
    for field, phrases in (
        ("stop_sequences", params.stop_token_sequences),
        ("bad_words", params.bad_token_sequences),
    ):
        data = [number for phrase in phrases for number in (len(phrase), *phrase)]
        row[field]["size"] = len(data)
        row[field]["data"][: len(data)] = data
    return settings
