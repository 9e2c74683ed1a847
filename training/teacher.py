"""Runs the frozen model through the engine, and keeps its hidden state for every token."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from tandem.core.request import RequestLimits
from tandem.core.sampling_params import SamplingParams
from tandem.engine.engine import Engine
from tandem.engine.sequence import Sequence
from tandem.ops.tensor import rows_as_float32

HELD_OUT_EVERY = 16
_MAX_HELD_OUT = 64


def is_held_out(index: int) -> bool:
    return index % HELD_OUT_EVERY == 0 and index < HELD_OUT_EVERY * _MAX_HELD_OUT


@dataclass(frozen=True)
class Task:
    """A prompt for the teacher to read, and perhaps to continue."""

    prompt: list[int]
    new_tokens: int = 0  # the most that the model generates; with 0, the prompt is trained on
    temperature: float = 0.7
    held_out: bool = False  # then the model writes greedily, and the head is tested on that
    follow_up: Callable[[list[int]], "Task"] | None = None  # makes a task from this one's output


@dataclass(frozen=True)
class Passage:
    """A training example: tokens, and the teacher's hidden state at each."""

    tokens: NDArray[np.int32]  # [length]
    states: NDArray[np.float16]  # [length, hidden], after the final norm
    start: int  # the tokens before this one are only context
    held_out: bool


class Teacher:
    def __init__(
        self, engine: Engine, limits: RequestLimits, tasks: Iterator[Task], seed: int
    ) -> None:
        self._engine = replace(engine, overlap=False)  # each step's states are read before the next
        self._limits = limits
        self._tasks = tasks
        self._rng = np.random.default_rng(seed)
        self._active: dict[Sequence, Task] = {}
        # Kept by KV block, so that a prefix which the cache supplies has its states too.
        pool, hidden = engine.pool, engine.runner.model.buffers.normed.shape[1]
        self._states = np.zeros((pool.num_blocks, pool.layout.block_size, hidden), np.float16)

    def step(self) -> list[Passage]:
        """The passages that one more step completes."""
        scheduler = self._engine.scheduler
        while len(self._active) < scheduler.limits.max_rows:
            self._add(next(self._tasks))
        for sequence in scheduler.admit():
            scheduler.start(sequence)
        rows = {sequence: sequence.row for sequence in scheduler.running}
        tables = {sequence.row: sequence.blocks for sequence in scheduler.running}
        generated = self._engine.step()
        assert generated is not None, "the tasks are endless"
        self._save_states(tables)
        passages = []
        for sequence in (sequence for sequence, tokens in generated if tokens.finish_reason):
            task = self._active.pop(sequence)
            if task.follow_up:
                following = task.follow_up(sequence.tokens[len(task.prompt) :])
                self._add(replace(following, held_out=task.held_out))
            else:
                blocks = tables[rows[sequence]]
                passages.append(self._make_passage(task, sequence.tokens[:-1], blocks))
        return _long_enough(passages)

    def unfinished(self) -> list[Passage]:
        """The passages that the running tasks have so far."""
        return _long_enough(
            self._make_passage(task, sequence.tokens[: sequence.computed], sequence.blocks)
            for sequence, task in self._active.items()
        )

    def _add(self, task: Task) -> None:
        limit = self._limits.max_model_len
        if len(task.prompt) >= limit:
            task = replace(task, prompt=task.prompt[-(limit // 2) :])
        params = SamplingParams(
            max_tokens=min(task.new_tokens + 1, limit - len(task.prompt)),
            temperature=0 if task.held_out and not task.follow_up else task.temperature,
            seed=int(self._rng.integers(2**63)),
        )
        request = self._limits.make_request(task.prompt, params)
        self._active[self._engine.scheduler.add(request)] = task

    def _save_states(self, tables: dict[int | None, list[int]]) -> None:
        runner, size = self._engine.runner, self._states.shape[1]
        buffers, hidden = runner.bound.buffers, runner.model.buffers.normed
        tensors = [buffers.token_rows, buffers.positions, hidden]
        rows, positions, states = self._engine.pool.device.download(tensors)()
        count = runner.shape.tokens
        rows, positions = rows.view(np.int32)[:count], positions.view(np.int32)[:count]
        ran = np.flatnonzero(rows >= 0)
        blocks = [tables[int(rows[t])][positions[t] // size] for t in ran]
        self._states[blocks, positions[ran] % size] = rows_as_float32(hidden, states, ran)

    def _make_passage(self, task: Task, tokens: list[int], blocks: list[int]) -> Passage:
        states = self._states[blocks].reshape(-1, self._states.shape[2])[: len(tokens)]
        start = len(task.prompt) if task.new_tokens else 1
        return Passage(np.array(tokens, np.int32), states, start, task.held_out)


def _long_enough(passages: Iterable[Passage]) -> list[Passage]:
    """Keeps the passages that have room for two drafts."""
    return [passage for passage in passages if len(passage.tokens) >= passage.start + 3]
