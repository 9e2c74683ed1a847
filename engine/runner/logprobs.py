"""Top logprobs and prompt logprobs. They run outside the graphs, in the steps that want them."""

from collections.abc import Callable
from itertools import accumulate

import numpy as np

from tandem.core.output_tokens import TokenScore
from tandem.core.sampling_params import MAX_TOP_LOGPROBS
from tandem.engine.scheduler.output import SchedulerOutput
from tandem.models.layers.linear import Linear
from tandem.ops.batch import BoundBatch
from tandem.ops.device import Device
from tandem.ops.tensor import Tensor

PendingScores = Callable[[], dict[int, list[TokenScore]]]  # waits, and returns them by entry

_COLUMNS = 1 + MAX_TOP_LOGPROBS  # the target, then the likeliest tokens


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
        return self._download(self._prompt_table, spans)

    def launch_top_logprobs(self, bound: BoundBatch, step: SchedulerOutput) -> PendingScores:
        width = step.width
        spans = {e: (slice(e * width, (e + 1) * width), count) for e, count in step.top_logprobs}
        counts = np.full(step.sampled * width, -1, np.int32)
        for slots, count in spans.values():
            counts[slots] = count
        self._device.write(self._counts, counts)
        inputs = (self._logits, bound.buffers.sampled, self._counts)
        self._device.kernels.top_logprobs(*inputs, self._sample_table, 0, len(counts))
        return self._download(self._sample_table, spans)

    def _download(
        self, table: tuple[Tensor, Tensor], spans: dict[int, tuple[slice, int]]
    ) -> PendingScores:
        download = self._device.download(table)

        def wait() -> dict[int, list[TokenScore]]:
            tokens, logprobs = download()
            tokens = tokens.view(np.int32).reshape(-1, _COLUMNS)
            logprobs = logprobs.view(np.float32).reshape(-1, _COLUMNS)
            return {
                entry: list(
                    map(_to_score, *(x[rows, : 1 + count].tolist() for x in (tokens, logprobs)))
                )
                for entry, (rows, count) in spans.items()
            }

        return wait


def _allocate_table(device: Device, rows: int) -> tuple[Tensor, Tensor]:
    return device.zeros([rows, _COLUMNS], "int32"), device.zeros([rows, _COLUMNS], "float32")


def _to_score(tokens: list[int], logprobs: list[float]) -> TokenScore:
    top = tuple(zip(tokens[1:], logprobs[1:], strict=True))
    return logprobs[0], top[: len(top) - tokens.count(-1)]
