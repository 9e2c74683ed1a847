"""Teaches the head to give the target's next hidden state, and so its next distribution."""

import random
from collections.abc import Iterator, Sequence
from dataclasses import astuple, dataclass

import numpy as np

from tandem.core.config import TrainConfig
from tandem.engine.spec import EngineSpec
from tandem.models.architecture import EMBEDDING, FINAL_NORM, LM_HEAD
from tandem.ops.device import Device, HostArray
from tandem.ops.tensor_library import Array
from tandem.training.autograd import open_framework
from tandem.training.initial_weights import first_weights
from tandem.training.optimizer import Optimizer
from tandem.training.student import Frozen, Guess, Student
from tandem.training.teacher import Passage

_TEMPERATURE = 0.6  # of the target's distribution; its likeliest tokens matter most to a draft
_STATE_WEIGHT = 3.0  # of the states' squared error, beside the cross-entropy
_SECOND_DRAFT_FROM = 0.6  # of the training; it doubles a step's cost
_RATE = 1.2  # over the hidden size


@dataclass(frozen=True)
class Acceptance:
    """Greedy decoding with two drafts, replayed over text that the head has not seen."""

    steps: int = 0
    first: int = 0  # accepted
    second: int = 0

    def __add__(self, other: "Acceptance") -> "Acceptance":
        return Acceptance(*(a + b for a, b in zip(astuple(self), astuple(other), strict=True)))

    def __str__(self) -> str:
        if not self.steps:
            return "Held-out acceptance: the run was too short to hold any text out."
        first, second = self.first / self.steps, self.second / self.steps
        return (
            f"Held-out acceptance, over {self.steps:,} greedy steps: first draft {first:.0%}, "
            f"second draft {second:.0%}; {1 + first + second:.2f} tokens a step with 2 drafts."
        )


class Learner:
    def __init__(
        self, spec: EngineSpec, device: Device, config: TrainConfig, first: Sequence[Passage]
    ) -> None:
        """The `first` passages set the draft vocabulary and the first weights."""
        f = open_framework(spec.backend)
        source, architecture = spec.weights, spec.architecture

        def read(name: str) -> HostArray:
            return f.floats(device.library.cast(source.weight(name).read(device), "bfloat16"))

        embedding = read(EMBEDDING)
        frozen = Frozen(embedding, read(FINAL_NORM))
        self.vocabulary = _likeliest(first, len(embedding), config.draft_vocab_size)
        self.agreement = 0.0  # of the first draft with the target, in the last batches
        self._f = f
        self._output = f.array(
            (read(LM_HEAD) if source.has(LM_HEAD) else embedding)[self.vocabulary]
        )
        weights = first_weights(architecture, frozen, first, config.seed)
        self._student = Student(f, architecture, frozen, weights)
        self._optimizer = Optimizer(f, self._student.weights)
        self._batch_tokens = 8192 if spec.backend.device == "cuda" else 1536
        self._rng = random.Random(config.seed)

    @property
    def steps(self) -> int:
        return self._optimizer.steps

    def weights(self) -> dict[str, HostArray]:
        return {name: self._f.floats(weight) for name, weight in self._student.weights.items()}

    def batches(self, passages: Sequence[Passage]) -> Iterator[list[Passage]]:
        """Endless. The passages of a batch are of about one length, so that little is padding."""
        while passages:
            batches: list[list[Passage]] = [[]]
            for passage in sorted(passages, key=lambda p: len(p.tokens) + 12 * self._rng.random()):
                if (len(batches[-1]) + 1) * len(passage.tokens) > self._batch_tokens:
                    batches.append([])
                batches[-1].append(passage)
            yield from self._rng.sample(batches, len(batches))

    def learn(self, batch: Sequence[Passage], progress: float) -> None:
        """One step. `progress` runs from 0 to 1 over the training."""
        loss, depths = 0, 1 if progress < _SECOND_DRAFT_FROM else 2
        for depth, guess in enumerate(self._student.guess(batch, depths)):
            slope, agreement = self._slope(guess)
            loss = (guess.states * slope).sum() * (0.5**depth / self._batch_tokens) + loss
            if depth == 0:
                self.agreement += (agreement - self.agreement) / min(self.steps + 1, 10)
        share = min((self.steps + 1) / 5, 1, 1.5 * max(1 - progress, 0))
        self._optimizer.step(loss, share * _RATE / self._output.shape[1])

    def _slope(self, guess: Guess) -> tuple[Array, float]:
        """The loss's gradient in the head's states. By hand, it needs no log-softmax."""
        f, states, wanted = self._f, guess.states.detach(), self._f.array(guess.wanted)
        own, target = (f.matmul(x, self._output, True) for x in (states, wanted / _TEMPERATURE))
        slope = f.matmul(f.softmax(own) - f.softmax(target), self._output)
        size = float(np.square(guess.wanted).sum(-1).mean()) + 1e-6
        agrees = f.host(own[::8].argmax(-1) == target[::8].argmax(-1))  # a sample will do
        return slope + (states - wanted) * (2 * _STATE_WEIGHT / size), float(agrees.mean())

    def acceptance(self, passage: Passage) -> Acceptance:
        """The passage must be the model's own greedy output."""
        f, tokens = self._f, passage.tokens[passage.start + 1 :].tolist()
        first, second = (
            self.vocabulary[f.host(f.matmul(guess.states.detach(), self._output, True).argmax(-1))]
            for guess in self._student.guess([passage], 2)
        )
        total, at = Acceptance(), 0
        while at + 1 < len(tokens):
            one = int(first[at] == tokens[at])
            two = int(one and second[at] == tokens[at + 1])
            total += Acceptance(1, one, two)
            at += 1 + one + two
        return total


def _likeliest(passages: Sequence[Passage], vocab_size: int, size: int | None) -> HostArray:
    """Of tokens that are equally rare, those with low ids: tokenizers number the common first."""
    counts = np.bincount(np.concatenate([p.tokens for p in passages]), minlength=vocab_size)
    ranked = np.argsort(-counts, kind="stable")
    return np.sort(ranked[: size or max(vocab_size // 6, 4096)]).astype(np.int32)
