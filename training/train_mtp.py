"""`tandem train-mtp`: the model writes or reads for a while, then the head learns from that."""

import sys
import tempfile
import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np
import psutil

from tandem.core.config import EngineConfig, LibraryName, ModelSettings, TrainConfig
from tandem.core.errors import TandemError
from tandem.core.hub import find_folder
from tandem.core.interrupts import deferred_interrupt
from tandem.engine.setup import load_engine
from tandem.engine.spec import EngineSpec, max_length, prepare_spec
from tandem.models.loader.mtp_weights import HEAD_FILE, save_head
from tandem.models.registry import read_architecture
from tandem.ops.backend import Backend, is_built_for_cuda
from tandem.training.corpus import Corpus
from tandem.training.student import check_trainable
from tandem.training.synthetic_data import invented_tasks
from tandem.training.teacher import Passage, Task, Teacher
from tandem.training.trainer import Acceptance, Learner

_TEACHING_SHARE = 0.55  # of the time
_READING_SHARE = 0.2  # at most, for checking the records of --data
_MOST_BYTES = 4 << 30  # of hidden states in one round


class _Clock:
    """Counts from the start of the command, and shows progress."""

    def __init__(self, began: float, seconds: float) -> None:
        self.total = seconds
        self._began = began
        self._next_line: dict[str, float] = {}

    @property
    def used(self) -> float:
        return time.monotonic() - self._began

    def show(self, text: str, now: bool = False) -> None:
        """Each phase, which is the text before a colon, has its own pause between lines."""
        phase = text.partition(":")[0]
        if now or self.used >= self._next_line.get(phase, 0):
            self._next_line[phase] = self.used + min(self.total / 20, 15)
            used, total = (f"{int(s) // 60}:{int(s) % 60:02}" for s in (self.used, self.total))
            print(f"{used} of {total}  {text}", file=sys.stderr, flush=True)


class _Training:
    def __init__(self, config: TrainConfig, clock: _Clock) -> None:
        spec = prepare_spec(_engine_config(config))
        tasks = _tasks(config, spec, clock)
        engine = load_engine(spec)
        limits = spec.renderer().limits(engine.pool.num_blocks * spec.limits.block_size)
        self.learner: Learner | None = None
        self.held_out: list[Passage] = []
        self._teacher = Teacher(engine, limits, tasks, config.seed)
        self._new_learner = partial(Learner, spec, engine.pool.device, config)
        self._clock = clock
        self._tokens = 0
        self._step_seconds = 0.0

    def run(self, until: float) -> None:
        """One round, or several if the hidden states would not fit in memory at once."""
        clock, taught, learned = self._clock, 0.0, 0.0
        to_learn = (until - clock.used) * (1 - _TEACHING_SHARE)
        is_last = to_learn <= 0
        while not is_last:
            began = clock.used
            passages, is_last = self._teach(until - (to_learn - learned))
            taught += clock.used - began
            # Unspent time carries over, or one step longer than a round's share would be the last.
            seconds = taught * (1 - _TEACHING_SHARE) / _TEACHING_SHARE - learned
            began, end = clock.used, until if is_last else min(clock.used + seconds, until)
            if passages:
                self._learn(passages, end, finish=began + to_learn - learned, seconds=to_learn)
            learned += clock.used - began

    def _learn(self, passages: list[Passage], until: float, finish: float, seconds: float) -> None:
        """With no more teaching, all the `seconds` of learning would be over at `finish`."""
        clock = self._clock
        self.learner = learner = self.learner or self._new_learner(passages)
        for batch in learner.batches(passages):
            began = clock.used
            if began + self._step_seconds >= until:
                return
            with deferred_interrupt():  # Paddle would make another error of it
                learner.learn(batch, progress=1 - (finish - began) / seconds)
            self._step_seconds = clock.used - began
            clock.show(
                f"training: step {learner.steps:,}, {learner.agreement:.0%} right on this text"
            )

    def _teach(self, until: float) -> tuple[list[Passage], bool]:
        """New passages to learn from, and whether they are the last."""
        passages: list[Passage] = []
        room, is_last = min(psutil.virtual_memory().available // 2, _MOST_BYTES), False
        while room > 0 and not is_last:
            made = self._teacher.step()
            if is_last := self._clock.used >= until:
                made += self._teacher.unfinished()
            for passage in made:
                (self.held_out if passage.held_out else passages).append(passage)
                room -= passage.states.nbytes
                self._tokens += len(passage.tokens) - passage.start
            self._clock.show(f"running the model: {self._tokens:,} tokens", now=is_last)
        return passages, is_last


def train_head(config: TrainConfig, began: float) -> tuple[Path, Acceptance]:
    """Ends `config.minutes` after `began`, a time.monotonic(). Ctrl-C keeps what was learned."""
    clock, folder = _Clock(began, 60 * config.minutes), config.out
    _check_folder(folder, config.overwrite)
    training = _Training(config, clock)
    loading = clock.used
    closing = min(3 + clock.total / 100, 20)  # for saving, measuring and exiting
    try:
        training.run(until=clock.total - closing)
    except KeyboardInterrupt:
        if not (training.learner and training.learner.steps):
            raise
        clock.show("interrupted; saving the head as it is", now=True)
    if not ((learner := training.learner) and learner.steps):
        raise TandemError(
            f"--minutes {config.minutes:g} left no time to train, as loading took "
            f"{loading:.0f} s; raise it"
        )
    path = save_head(folder, learner.weights(), learner.vocabulary)
    end, acceptance = min(clock.used + closing, clock.total) - 2, Acceptance()
    for passage in training.held_out:
        acceptance += learner.acceptance(passage)
        if clock.used >= end:
            break
    return path, acceptance


def _check_folder(folder: Path, overwrite: bool) -> None:
    """Now, and not after the training."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        raise TandemError(f"--out: cannot write into {folder}: {error.strerror}") from error
    if (folder / HEAD_FILE).exists() and not overwrite:
        raise TandemError(f"{folder / HEAD_FILE} exists; choose another --out, or add --overwrite")


def _engine_config(config: TrainConfig) -> EngineConfig:
    backend = _backend_for(config)
    if backend.notice:
        print(backend.notice, file=sys.stderr, flush=True)
    on_gpu = backend.device == "cuda"
    # On a CPU, many texts at once are cheaper by the token, but a short run would finish none.
    rows = 128 if on_gpu else int(np.clip(10 * config.minutes, 8, 48))
    architecture = read_architecture(find_folder(config.model))
    check_trainable(architecture)
    limit = max_length(None, architecture)
    length = min(512 if on_gpu else 320, limit, 16 * (config.num_blocks or limit))
    return EngineConfig.checked(
        **config.model_dump(include=set(ModelSettings.model_fields))
        | {"device": backend.device, "tensor_library": backend.library},
        max_model_len=length,
        max_num_seqs=rows,
        max_num_batched_tokens=512 if on_gpu else 256,
        num_blocks=config.num_blocks or rows * -(-length // 16),
    )


def _backend_for(config: TrainConfig) -> Backend:
    """Any build serves on a GPU, but a head learns there only with one that is built for CUDA."""
    names: list[LibraryName] = ["paddle", "torch"]
    able = [n for n in names if config.tensor_library in (None, n) and is_built_for_cuda(n)]
    backend = Backend.choose(config.device, config.tensor_library)
    if backend.device == "cpu":
        return backend
    if able:
        return Backend("cuda", able[0])
    lack = (
        "training on a GPU needs a tensor library that is built for CUDA; add the extra torch, or "
        "uninstall paddlepaddle and add the extra gpu"
    )
    if config.device == "cuda":
        raise TandemError(f"{lack}, or use --device cpu")
    return Backend("cpu", backend.library, f"Using the CPU, since {lack}.")


def _tasks(config: TrainConfig, spec: EngineSpec, clock: _Clock) -> Iterator[Task]:
    sizes = (spec.architecture.config.vocab_size, spec.limits.max_length)
    if not config.data:
        return invented_tasks(spec.renderer(), *sizes, config.seed)
    until = clock.used + _READING_SHARE * clock.total

    def may_go_on(records: int) -> bool:
        is_late = clock.used > until
        clock.show(f"reading: {records:,} records" + "; no time for more" * is_late, now=is_late)
        return not is_late

    return Corpus(config.data, spec.renderer(), *sizes, may_go_on).tasks(config.seed)
