"""Top logprobs and prompt logprobs. They run outside the graphs, in the steps that want them."""

from collections.abc import Callable
from itertools import accumulate

import numpy as np

from tandem.core.output_tokens import PackedTop, TokenScore, unpack_top
from tandem.core.sampling_params import MAX_TOP_LOGPROBS
from tandem.engine.scheduler.output import SchedulerOutput
from tandem.models.layers.linear import Linear
from tandem.ops.batch import BoundBatch
from tandem.ops.device import Device, HostArray
from tandem.ops.tensor import Tensor

PendingScores = Callable[[], dict[int, list[TokenScore]]]  # waits, and returns them by entry
PendingTops = Callable[[], dict[int, list[PackedTop]]]

_COLUMNS = 1 + MAX_TOP_LOGPROBS  # the target, then the likeliest tokens
_PAIR_BYTES = 8  # of a token and its logprob


class LogprobsComputer:
    """`hidden` and `logits` are the runner's, with a row for each slot."""

    def __init__(
        self, device: Device, lm_head: Linear, hidden: Tensor, logits: Tensor, max_tokens: int
    ) -> None:
        self._device = device
        self._lm_head = lm_head
        self._hidden = hidden
        self._logits = logits
        self._slots = slots = logits.shape[0]
        self._packed = device.zeros([slots], "int32")
        self._targets = device.zeros([slots], "int32")
        self._counts = device.zeros([slots], "int32")
        self._sample_table = _allocate_table(device, slots)
        self._prompt_table = _allocate_table(device, max_tokens)

    def launch_prompt_logprobs(
        self, bound: BoundBatch, step: SchedulerOutput, states: Tensor
    ) -> PendingScores:
        """Overwrites the logits. It takes as many tokens at a time as there are slots."""
        kernels, spans = self._device.kernels, {}
        starts = accumulate((tokens for _, tokens, _ in step.prompt_logprobs), initial=0)
        for (entry, tokens, count), start in zip(step.prompt_logprobs, starts, strict=False):
            spans[entry] = (slice(start, start + tokens), count)
            self._device.write(self._counts, np.full(self._slots, count, np.int32))
            for first in range(0, tokens, self._slots):
                size = min(self._slots, tokens - first)
                kernels.gather_prompt_targets(
                    bound, entry, first, self._packed, self._targets, size
                )
                kernels.gather(self._packed, states, self._hidden, size)
                self._lm_head(self._hidden, self._logits, size)
                inputs = (self._logits, self._targets, self._counts)
                kernels.top_logprobs(*inputs, self._prompt_table, start + first, size)
        download = self._device.download(self._prompt_table)

        def wait() -> dict[int, list[TokenScore]]:
            tokens, logprobs = map(_as_rows, download())
            return {
                entry: _to_scores(tokens[rows], logprobs[rows], count)
                for entry, (rows, count) in spans.items()
            }

        return wait

    def launch_top_logprobs(self, bound: BoundBatch, step: SchedulerOutput) -> PendingTops:
        width, by_entry = step.width, [-1] * step.sampled
        for entry, count in step.top_logprobs:
            by_entry[entry] = count
        counts = np.array(by_entry, np.int32).repeat(width)
        self._device.write(self._counts, counts)
        inputs = (self._logits, bound.buffers.sampled, self._counts)
        self._device.kernels.top_logprobs(*inputs, self._sample_table, 0, len(counts))
        download = self._device.download(self._sample_table)

        def wait() -> dict[int, list[PackedTop]]:
            tokens, logprobs = (_as_rows(table)[: len(counts)] for table in download())
            tops = _pack_tops(tokens, logprobs, counts)
            return {e: tops[e * width : (e + 1) * width] for e, _ in step.top_logprobs}

        return wait


def _allocate_table(device: Device, rows: int) -> tuple[Tensor, Tensor]:
    return device.zeros([rows, _COLUMNS], "int32"), device.zeros([rows, _COLUMNS], "float32")


def _as_rows(table: HostArray) -> HostArray:
    """[rows, _COLUMNS] int32, which for logprobs are their bits."""
    return table.view(np.int32).reshape(-1, _COLUMNS)


def _pack_tops(tokens: HostArray, logprobs: HostArray, counts: HostArray) -> list[PackedTop]:
    """The kernel has written `counts` tokens a row, and -1 for any that it could not find."""
    pairs = np.stack([tokens[:, 1:], logprobs[:, 1:]], axis=-1)
    is_found = (tokens[:, 1:] >= 0) & (np.arange(MAX_TOP_LOGPROBS) < counts[:, None])
    data, starts = pairs.tobytes(), range(0, pairs.nbytes, MAX_TOP_LOGPROBS * _PAIR_BYTES)
    sizes = (is_found.sum(axis=1) * _PAIR_BYTES).tolist()
    return [data[start : start + size] for start, size in zip(starts, sizes, strict=True)]


def _to_scores(tokens: HostArray, logprobs: HostArray, count: int) -> list[TokenScore]:
    tops = map(unpack_top, _pack_tops(tokens, logprobs, np.full(len(tokens), count)))
    return list(zip(logprobs[:, 0].view(np.float32).tolist(), tops, strict=True))
