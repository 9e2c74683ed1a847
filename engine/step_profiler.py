"""Times a few steps of a loaded engine before it serves, and fits its cost model to them."""

import math
import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from operator import itemgetter

from tandem.core.config import EngineConfig
from tandem.core.request import RequestLimits
from tandem.core.sampling_params import SamplingParams
from tandem.core.step_budget import StepBudget
from tandem.core.step_costs import StepCostModel, StepWork
from tandem.engine.batch_limits import BatchLimits
from tandem.engine.kv_cache.kv_pool import KVPool
from tandem.engine.runner.model_runner import ModelRunner
from tandem.engine.scheduler.output import RowStart, SchedulerOutput, StateStart
from tandem.ops.batch import PromptChunk

# The default target is so many of the shortest step, and no less than a reader could notice.
_TARGET_STEPS, _MIN_TARGET_MS = 8, 50
_TTFT_IN_GAPS = 20  # the default limit on a first token, in default limits on a gap
_RUNS = 2  # of each step, and the faster counts
_SIZES_PER_DOUBLING = 4
_KEYS_PER_ROW, _PROMPT_CONTEXT = 2048, 8192  # enough for attention to stand out from the noise

Measured = tuple[StepWork, float]


def profile_budget(
    runner: ModelRunner,
    pool: KVPool,
    limits: BatchLimits,
    heads: int,
    config: EngineConfig,
    agree: Callable[[float], float] = float,
) -> StepBudget:
    """`heads` are one rank's query heads. The pool must hold nothing yet. With several attention
    groups, `agree` gives all the same seconds for a step, so that they choose the same next one."""
    profiler, device = StepProfiler(runner, pool, limits, agree), pool.device
    shortest = min((profiler.decode(1, 1) for _ in range(_RUNS)), key=itemgetter(1))
    default_ms = max(10 * math.ceil(_TARGET_STEPS * shortest[1] * 100), _MIN_TARGET_MS)
    sizes = list(_sizes(device.tile_tokens, limits.max_tokens))

    steps, chunk = [shortest], 1
    for size in sizes:
        if size > min(profiler.longest, limits.token_budget) or steps[-1][1] > default_ms / 1e3:
            break
        if device.asynchronous or size >= 2 * chunk:  # a CPU's time is close to linear
            steps.append(profiler.prompt(0, chunk := size))
    chunk = max((size for size in sizes if 2 * size <= chunk), default=1)
    context = _PROMPT_CONTEXT if device.asynchronous else _KEYS_PER_ROW
    steps.append(profiler.prompt(min(context, profiler.longest - chunk), chunk))
    for tiles, keys in (1, 1), (2, 1), (1, _KEYS_PER_ROW):
        steps.append(profiler.decode(tiles * device.tile_tokens, keys))

    costs = StepCostModel.fit(steps, sizes, math.ceil(device.attention_rows / heads))
    itl_ms = config.target_itl_ms or default_ms
    ttft_ms = getattr(config, "target_ttft_ms", None) or _TTFT_IN_GAPS * default_ms
    return StepBudget(costs, limits.token_budget, itl_ms / 1e3, ttft_ms / 1e3)


def _sizes(tile: int, most: int) -> Iterator[int]:
    """Whole tiles, and fewer of the possible counts as they grow."""
    tiles = 1
    while tiles * tile < most:
        yield tiles * tile
        tiles += max((1 << tiles.bit_length()) // 2 // _SIZES_PER_DOUBLING, 1)
    yield most


class StepProfiler:
    """Runs steps past the scheduler. A row's cached tokens are whatever its blocks hold, which
    does not change the work, and nothing enters the prefix cache."""

    def __init__(
        self,
        runner: ModelRunner,
        pool: KVPool,
        limits: BatchLimits,
        agree: Callable[[float], float] = float,
    ) -> None:
        self._runner, self._pool, self._limits, self._agree = runner, pool, limits, agree
        self._repeats = 2 if pool.device.asynchronous else 1  # a GPU's launches overlap its steps
        # States get the first blocks, and each column of the tables an equal run of the others. So
        # no kernel reads what one of another kind has written, which might not be finite.
        state, self._columns = limits.state_blocks, sum(limits.table_parts)
        states = max(min(limits.max_rows, pool.num_blocks // 2 // state), 1) if state else 0
        self._first_block = states * state
        self._blocks = (pool.num_blocks - self._first_block) // self._columns  # of a column
        self.longest = min(limits.max_length, self._blocks * limits.block_size) - 1  # prompt
        blocks_per_row = limits.blocks_for(1 + self._output_tokens)
        self._most_rows = max(min(states or limits.max_rows, self._blocks // blocks_per_row), 1)

    @property
    def _output_tokens(self) -> int:
        return 1 + _RUNS * self._repeats + self._limits.width

    def prompt(self, before: int, count: int) -> Measured:
        """One chunk that ends its prompt."""
        start = self._start(0, before + count, before, 1, first_block=0)
        step = _step((start,), ((0, count),), decodes=0)
        step = replace(step, chunks=(PromptChunk(count, before + count),))
        return StepWork().with_chunk(before, count, logits=1), self._time(step)

    def decode(self, rows: int, context: int) -> Measured:
        """The rows and their context are cut to what the engine holds."""
        rows = min(rows, self._most_rows)
        room = min(self._blocks // rows * self._limits.block_size, self.longest + 1)
        context = max(min(context, room - self._output_tokens), 1)
        blocks = self._limits.blocks_for(context + self._output_tokens)
        starts = tuple(
            self._start(row, context, context - 1, self._output_tokens, row * blocks)
            for row in range(rows)
        )
        step = _step(starts, tuple((row, 1) for row in range(rows)), decodes=rows)
        self._runner.launch(self._pool, step)()  # writing the rows takes longer than a step
        return StepWork(rows, rows, rows * context), self._time(replace(step, starts=()))

    def _start(
        self, row: int, length: int, computed: int, output: int, first_block: int
    ) -> RowStart:
        vocab, longest = self._runner.model.vocab_size, self.longest + 1
        tokens = tuple((row + 7919 * index) % vocab for index in range(length))  # varied, for MoE
        params = SamplingParams(max_tokens=min(output, longest - length), seed=0)
        request = RequestLimits(vocab, frozenset(), longest, longest).make_request(tokens, params)
        limits, firsts = self._limits, range(self._first_block, self._pool.num_blocks, self._blocks)
        indices = range(first_block, first_block + limits.blocks_for(request.max_length))
        blocks = tuple(first + index for index in indices for first in firsts[: self._columns])
        running = tuple(range(row * limits.state_blocks, (row + 1) * limits.state_blocks))
        return RowStart(
            row, request, tokens, computed, blocks, StateStart(running) if running else None
        )

    def _time(self, step: SchedulerOutput) -> float:
        def run() -> float:
            began = time.perf_counter()
            for wait in [self._runner.launch(self._pool, step) for _ in range(self._repeats)]:
                wait()
            return (time.perf_counter() - began) / self._repeats

        return self._agree(min(run() for _ in range(_RUNS)))


def _step(
    starts: tuple[RowStart, ...], entries: tuple[tuple[int, int], ...], decodes: int
) -> SchedulerOutput:
    return SchedulerOutput(starts, False, (), entries, decodes, sampled=len(entries))
