"""Moves NumPy arrays to a device and back, and sets up batches by hand."""

from dataclasses import dataclass, field, replace

import numpy as np

from tandem.core.request import Request
from tandem.core.sampling_params import SamplingParams
from tandem.engine.batch_limits import BatchLimits
from tandem.engine.runner.input_batch import BatchWriter, allocate_batch
from tandem.engine.scheduler.output import RowStart, RowStatus, SchedulerOutput


def bfloat16_bits(values):
    bits = np.asarray(values, np.float32).view(np.uint32)
    return ((bits + 0x7FFF + (bits >> 16 & 1)) >> 16).astype(np.uint16)


def from_bits(bits):
    return (bits.astype(np.uint32) << 16).view(np.float32)


def normal(rng, *shape, scale=1.0):
    """Random values that bfloat16 holds exactly."""
    return from_bits(bfloat16_bits(rng.normal(0, scale, shape))).astype(np.float64)


@dataclass
class Row:
    """One request of a batch that a test sets up."""

    tokens: list
    computed: int = 0
    prompt_length: int | None = None
    max_length: int | None = None
    blocks: list = field(default_factory=list)
    drafts: list = field(default_factory=list)
    status: RowStatus = RowStatus.RUNNING
    end_tokens: tuple = ()
    seed: int = 0
    params: SamplingParams = field(default_factory=SamplingParams)
    reasoning: tuple | None = None
    grammar: str | None = None
    pictures: tuple = ()
    adapter_slot: int = -1

    def __post_init__(self):
        self.prompt_length = self.prompt_length or len(self.tokens)
        self.max_length = self.max_length or len(self.tokens) + 8


class Harness:
    def __init__(self, device):
        self.device = device
        self.kernels = device.kernels

    def put(self, values, dtype=None):
        dtype = dtype or self.device.activations
        tensor = self.device.zeros(np.shape(values), dtype)
        self.set(tensor, values)
        return tensor

    def set(self, tensor, values):
        dtype = str(tensor.dtype)
        data = bfloat16_bits(values) if dtype == "bfloat16" else np.asarray(values, dtype)
        self.device.write(tensor, data)

    def poisoned(self, *shape, dtype=None):
        """Full of NaNs, which show what an op has not written."""
        return self.put(np.full(shape, np.nan), dtype)

    def matrix(self, values):
        return self.device.matrix(self.put(values, "bfloat16"))

    def get(self, tensor):
        [data] = self.device.download([tensor])()
        dtype = str(tensor.dtype)
        values = from_bits(data.view(np.uint16)) if dtype == "bfloat16" else data.view(dtype)
        return values.reshape(tensor.shape)

    def assert_close(self, actual, expected):
        """Row by row, so that one wrong row cannot hide among many right ones."""
        tolerance = 2e-5 if self.device.name == "cpu" else 8e-3
        error = np.linalg.norm(actual - expected, axis=-1) / np.linalg.norm(expected, axis=-1)
        assert error.max() < tolerance

    def batch(self, rows, entries, width=1, block_size=16, free=()):
        """Row i of the batch is rows[i]."""
        limits = BatchLimits(
            max_rows=max(len(rows), len(entries)),
            max_length=max(row.max_length for row in rows),
            token_budget=sum(count for _, count in entries) + 3,
            block_size=block_size,
            width=width,
        )
        bound = allocate_batch(self.device, limits)
        starts = []
        for index, row in enumerate(rows):
            request = Request(
                "", (), row.prompt_length, row.max_length, row.seed, row.end_tokens, row.params
            )
            request = replace(
                request, reasoning=row.reasoning, grammar=row.grammar, pictures=row.pictures
            )
            tokens = (*row.tokens, *row.drafts)
            rest = (row.computed, tuple(row.blocks), None, row.adapter_slot)
            starts.append(RowStart(index, request, tokens, *rest))
        scheduler_output = SchedulerOutput(tuple(starts), False, tuple(free), tuple(entries), 0, 0)
        BatchWriter(self.device, bound).apply(scheduler_output, len(entries))
        self.set(bound.batch.length, [len(row.tokens) for row in rows])
        self.set(bound.batch.num_drafts, [len(row.drafts) for row in rows])
        self.set(bound.batch.status, [row.status for row in rows])
        self.kernels.pack(bound, len(entries), limits.token_budget)
        return bound
