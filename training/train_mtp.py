"""`tandem train-mtp`: the model writes or reads for a while, then the head learns from that."""

import sys
import tempfile
import time
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import psutil

from tandem.core.config import EngineConfig, LibraryName, ModelSettings, TrainConfig
from tandem.core.errors import TandemError
from tandem.core.hub import find_folder
from tandem.core.interrupts import deferred_interrupt
from tandem.engine.engine_spec import EngineSpec
from tandem.engine.kv_cache.cache_groups import CacheGroups
from tandem.engine.setup import load_engine
from tandem.engine.spec_resolution import max_length, prepare_spec
from tandem.models.loader.mtp_weights import HEAD_FILE, save_head
from tandem.models.registry import read_architecture
from tandem.ops.backend import Backend, is_built_for_cuda
from tandem.training.corpus import Corpus
from tandem.training.synthetic_data import synthetic_tasks
from tandem.training.teacher import Passage, Task, Teacher
from tandem.training.trainable import check_trainable
from tandem.training.trainer import Acceptance, Trainer

_TEACHER_SHARE = 0.55  # of the time, for running the teacher
_READING_SHARE = 0.2  # at most, for checking the records of --data
_MAX_STATE_BYTES = 4 << 30  # of hidden states in one round


class _ProgressClock:
    """Counts from the start of the command, and shows progress."""

    def __init__(self, began: float, seconds: float) -> None:
        self.total = seconds
        self._began = began
        self._next_line: dict[str, float] = {}

    @property
    def elapsed(self) -> float:
        return time.monotonic() - self._began

    def show(self, text: str, now: bool = False) -> None:
        """Each phase, which is the text before a colon, has its own pause between lines."""
        phase = text.partition(":")[0]
        if now or self.elapsed >= self._next_line.get(phase, 0):
            self._next_line[phase] = self.elapsed + min(self.total / 20, 15)
            used, total = (f"{int(s) // 60}:{int(s) % 60:02}" for s in (self.elapsed, self.total))
            print(f"{used} of {total}  {text}", file=sys.stderr, flush=True)


class _TrainingRun:
    def __init__(self, config: TrainConfig, clock: _ProgressClock) -> None:
        spec = _prepare_teacher(config)
        tasks = _make_tasks(config, spec, clock)
        engine = load_engine(spec)
        limits = spec.renderer().limits(engine.longest_request)
        self.trainer: Trainer | None = None
        self.held_out: list[Passage] = []
        self._teacher = Teacher(engine, limits, tasks, config.seed)
        self._new_trainer = partial(Trainer, spec, engine.pool.device, config)
        self._clock = clock
        self._tokens = 0
        self._step_seconds = 0.0

    def run(self, until: float) -> None:
        """One round, or several if the hidden states would not fit in memory at once."""
        clock, teacher_seconds, trained_seconds = self._clock, 0.0, 0.0
        training_budget = (until - clock.elapsed) * (1 - _TEACHER_SHARE)
        is_last = training_budget <= 0
        while not is_last:
            began = clock.elapsed
            passages, is_last = self._run_teacher(until - (training_budget - trained_seconds))
            teacher_seconds += clock.elapsed - began
            # Unspent time carries over, or one step longer than a round's share would be the last.
            seconds = teacher_seconds * (1 - _TEACHER_SHARE) / _TEACHER_SHARE - trained_seconds
            began, end = clock.elapsed, until if is_last else min(clock.elapsed + seconds, until)
            if passages:
                self._train(
                    passages,
                    end,
                    finish=began + training_budget - trained_seconds,
                    seconds=training_budget,
                )
            trained_seconds += clock.elapsed - began

    def _train(self, passages: list[Passage], until: float, finish: float, seconds: float) -> None:
        """Trains up to `until`. The learning rate follows the whole budget of `seconds`, which
        would end at `finish` if the teacher ran no more."""
        clock = self._clock
        self.trainer = trainer = self.trainer or self._new_trainer(passages)
        for batch in trainer.batches(passages):
            began = clock.elapsed
            if began + self._step_seconds >= until:
                return
            with deferred_interrupt():  # Paddle would turn Ctrl-C into another error
                trainer.train_step(batch, progress=1 - (finish - began) / seconds)
            self._step_seconds = clock.elapsed - began
            clock.show(
                f"training: step {trainer.steps:,}, {trainer.agreement:.0%} right on this text"
            )

    def _run_teacher(self, until: float) -> tuple[list[Passage], bool]:
        """Runs the teacher. Returns new passages to train on, and whether they are the last."""
        passages: list[Passage] = []
        free_bytes, is_last = min(psutil.virtual_memory().available // 2, _MAX_STATE_BYTES), False
        while free_bytes > 0 and not is_last:
            completed = self._teacher.step()
            if is_last := self._clock.elapsed >= until:
                completed += self._teacher.unfinished()
            for passage in completed:
                (self.held_out if passage.held_out else passages).append(passage)
                free_bytes -= passage.states.nbytes
                self._tokens += len(passage.tokens) - passage.start
            self._clock.show(f"running the model: {self._tokens:,} tokens", now=is_last)
        return passages, is_last


def train_head(config: TrainConfig, began: float) -> tuple[Path, Acceptance]:
    """Ends `config.minutes` after `began`, a time.monotonic(). Ctrl-C keeps what was learned."""
    clock, folder = _ProgressClock(began, 60 * config.minutes), config.out
    _check_folder(folder, config.overwrite)
    training = _TrainingRun(config, clock)
    loading_seconds = clock.elapsed
    closing_seconds = min(3 + clock.total / 100, 20)  # for saving, measuring and exiting
    try:
        training.run(until=clock.total - closing_seconds)
    except KeyboardInterrupt:
        if not (training.trainer and training.trainer.steps):
            raise
        clock.show("interrupted; saving the head as it is", now=True)
    if not ((trainer := training.trainer) and trainer.steps):
        raise TandemError(
            f"--minutes {config.minutes:g} left no time to train, as loading took "
            f"{loading_seconds:.0f} s; raise it"
        )
    path = save_head(folder, trainer.weights(), trainer.vocabulary)
    end, acceptance = min(clock.elapsed + closing_seconds, clock.total) - 2, Acceptance()
    for passage in training.held_out:
        acceptance += trainer.acceptance(passage)
        if clock.elapsed >= end:
            break
    return path, acceptance


def _check_folder(folder: Path, overwrite: bool) -> None:
    """Fails before the training if the head could not be saved after it."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        raise TandemError(f"--out: cannot write into {folder}: {error.strerror}") from error
    if (folder / HEAD_FILE).exists() and not overwrite:
        raise TandemError(f"{folder / HEAD_FILE} exists; choose another --out, or add --overwrite")


def _prepare_teacher(config: TrainConfig) -> EngineSpec:
    """By default its pool holds a whole text for every row."""
    spec = prepare_spec(_engine_config(config))
    one_text = CacheGroups(spec.limits).most_taken(spec.limits.max_length)
    blocks = {"num_blocks": config.num_blocks or spec.limits.max_rows * one_text}
    return replace(spec, config=spec.config.model_copy(update=blocks))


def _engine_config(config: TrainConfig) -> EngineConfig:
    backend = _choose_backend(config)
    if backend.notice:
        print(backend.notice, file=sys.stderr, flush=True)
    on_gpu = backend.device == "cuda"
    # On a CPU, many texts at once are cheaper by the token, but a short run would finish none.
    rows = 128 if on_gpu else int(np.clip(10 * config.minutes, 8, 48))
    folder = find_folder(config.model, config.revision, config.download_dir)
    architecture = read_architecture(folder, config.hf_overrides)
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


def _choose_backend(config: TrainConfig) -> Backend:
    """Any build serves on a GPU, but a head learns there only with one that is built for CUDA."""
    names: list[LibraryName] = ["paddle", "torch"]
    cuda_libraries = [
        n for n in names if config.tensor_library in (None, n) and is_built_for_cuda(n)
    ]
    backend = Backend.choose(config.device, config.tensor_library)
    if backend.device == "cpu":
        return backend
    if cuda_libraries:
        return Backend("cuda", cuda_libraries[0])
    reason = (
        "training on a GPU needs a tensor library that is built for CUDA; add the extra torch, or "
        "uninstall paddlepaddle and add the extra gpu"
    )
    if config.device == "cuda":
        raise TandemError(f"{reason}, or use --device cpu")
    return Backend("cpu", backend.library, f"Using the CPU, since {reason}.")


def _make_tasks(config: TrainConfig, spec: EngineSpec, clock: _ProgressClock) -> Iterator[Task]:
    sizes = (spec.architecture.config.vocab_size, spec.limits.max_length)
    if not config.data:
        return synthetic_tasks(spec.renderer(), *sizes, config.seed)
    until = clock.elapsed + _READING_SHARE * clock.total

    def should_continue(records: int) -> bool:
        is_late = clock.elapsed > until
        clock.show(f"reading: {records:,} records" + "; no time for more" * is_late, now=is_late)
        return not is_late

    return Corpus(config.data, spec.renderer(), *sizes, should_continue).tasks(config.seed)
