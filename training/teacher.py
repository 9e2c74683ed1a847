"""Runs the frozen model through the engine, and keeps its hidden state for every token."""

from collections import OrderedDict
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


@dataclass
class _Progress:
    task: Task
    states: NDArray[np.float16]  # [the most tokens that it may have, hidden]
    known: int = 0  # the first tokens, whose states those are


class Teacher:
    def __init__(
        self, engine: Engine, limits: RequestLimits, tasks: Iterator[Task], seed: int
    ) -> None:
        self._engine = replace(engine, overlap=False)  # each step's states are read before the next
        self._limits = limits
        self._tasks = tasks
        self._rng = np.random.default_rng(seed)
        self._active: dict[Sequence, _Progress] = {}
        engine.runner.keeps_all_states = True
        self._block_size = engine.scheduler.limits.block_size
        # By hash, so that a prefix which the cache supplies has its states too.
        self._recent_blocks: OrderedDict[bytes, NDArray[np.float16]] = OrderedDict()

    def step(self) -> list[Passage]:
        """The passages that one more step completes."""
        scheduler = self._engine.scheduler
        while len(self._active) < scheduler.limits.max_rows:
            self._add(next(self._tasks))
        for sequence in scheduler.admit():
            scheduler.start(sequence)
        by_row = {sequence.row: sequence for sequence in scheduler.running}
        generated = self._engine.step()
        assert generated is not None, "the tasks are endless"
        self._save_states(by_row)
        passages = []
        for sequence in (sequence for sequence, tokens in generated if tokens.finish_reason):
            progress = self._active.pop(sequence)
            if (task := progress.task).follow_up:
                following = task.follow_up(sequence.tokens[len(task.prompt) :])
                self._add(replace(following, held_out=task.held_out))
            else:
                passages.append(_make_passage(sequence, progress))
        return _long_enough(passages)

    def unfinished(self) -> list[Passage]:
        """The passages that the running tasks have so far."""
        return _long_enough(_make_passage(*each) for each in self._active.items())

    def _add(self, task: Task) -> None:
        limit = min(self._limits.max_model_len, self._limits.pool_tokens)
        if len(task.prompt) >= limit:
            task = replace(task, prompt=task.prompt[-(limit // 2) :])
        length = min(len(task.prompt) + task.new_tokens + 1, limit)
        params = SamplingParams(
            max_tokens=length - len(task.prompt),
            temperature=0 if task.held_out and not task.follow_up else task.temperature,
            seed=int(self._rng.integers(2**63)),
        )
        request = self._limits.make_request(task.prompt, params)
        hidden = self._engine.runner.model.buffers.normed.shape[1]
        progress = _Progress(task, np.empty((length, hidden), np.float16))
        self._active[self._engine.scheduler.add(request)] = progress

    def _save_states(self, by_row: dict[int | None, Sequence]) -> None:
        runner = self._engine.runner
        buffers, hidden = runner.bound.buffers, runner.model.buffers.normed
        tensors = [buffers.token_rows, buffers.positions, hidden]
        rows, positions, states = self._engine.pool.device.download(tensors)()
        count = runner.shape.tokens
        rows, positions = rows.view(np.int32)[:count], positions.view(np.int32)[:count]
        chunks = [np.flatnonzero(rows == row) for row in np.unique(rows[rows >= 0])]
        # A prefix may come from a chunk of the same step, which then starts earlier.
        for chunk in sorted(chunks, key=lambda chunk: positions[chunk[0]]):
            sequence, start = by_row[int(rows[chunk[0]])], int(positions[chunk[0]])
            if self._restore_prefix(sequence, start):
                self._extend(sequence, start, rows_as_float32(hidden, states, chunk))

    def _restore_prefix(self, sequence: Sequence, length: int) -> bool:
        """False if the engine has kept a block longer than we have. The passage then ends there."""
        progress, size = self._active[sequence], self._block_size
        while progress.known < length:
            index = progress.known // size
            if (key := sequence.block_hash(index, size)) not in self._recent_blocks:
                return False
            self._recent_blocks.move_to_end(key)
            progress.known = (index + 1) * size
            progress.states[index * size : progress.known] = self._recent_blocks[key]
        return True

    def _extend(self, sequence: Sequence, start: int, states: NDArray[np.float32]) -> None:
        progress, size, end = self._active[sequence], self._block_size, start + len(states)
        progress.states[start:end], progress.known = states, max(progress.known, end)
        for index in range(start // size, end // size):
            block = progress.states[index * size : (index + 1) * size]
            self._recent_blocks[sequence.block_hash(index, size)] = block.copy()
        while len(self._recent_blocks) > 2 * self._engine.pool.num_blocks:
            self._recent_blocks.popitem(last=False)


def _make_passage(sequence: Sequence, progress: _Progress) -> Passage:
    task, length = progress.task, progress.known
    tokens, states = np.array(sequence.tokens[:length], np.int32), progress.states[:length].copy()
    return Passage(tokens, states, len(task.prompt) if task.new_tokens else 1, task.held_out)


def _long_enough(passages: Iterable[Passage]) -> list[Passage]:
    """Keeps the passages that have room for two drafts."""
    return [passage for passage in passages if len(passage.tokens) >= passage.start + 3]
