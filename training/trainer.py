"""Trains the head to predict the target's next hidden state, and so its next distribution."""

import random
from collections.abc import Iterator, Sequence
from dataclasses import astuple, dataclass

import numpy as np

from tandem.core.config import TrainConfig
from tandem.engine.engine_spec import EngineSpec
from tandem.models.architecture import EMBEDDING, FINAL_NORM, LM_HEAD
from tandem.ops.device import Device, HostArray
from tandem.ops.tensor_library import Array
from tandem.training.autograd import open_framework
from tandem.training.initial_weights import initial_weights
from tandem.training.optimizer import Optimizer
from tandem.training.student import FrozenWeights, Prediction, Student
from tandem.training.teacher import Passage

_TEMPERATURE = 0.6  # of the target's distribution; its likeliest tokens matter most to a draft
_STATE_WEIGHT = 3.0  # of the states' squared error, beside the cross-entropy
_SECOND_DRAFT_FROM = 0.6  # the progress at which it is trained too; it doubles a step's cost
_LEARNING_RATE = 1.2  # the peak learning rate is this over the hidden size


@dataclass(frozen=True)
class Acceptance:
    """Greedy decoding with two drafts, replayed over text that the head has not seen."""

    steps: int = 0
    first: int = 0  # steps in which the first draft was accepted
    second: int = 0  # steps in which the second was too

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


class Trainer:
    def __init__(
        self, spec: EngineSpec, device: Device, config: TrainConfig, passages: Sequence[Passage]
    ) -> None:
        """The passages set the draft vocabulary and the initial weights."""
        f = open_framework(spec.backend)
        source, architecture = spec.weights, spec.architecture

        def read(name: str) -> HostArray:
            return f.to_float32_numpy(
                device.library.cast(source.weight(name).read(device), "bfloat16")
            )

        embedding = read(EMBEDDING)
        frozen = FrozenWeights(embedding, read(FINAL_NORM))
        self.vocabulary = _most_frequent_tokens(passages, len(embedding), config.draft_vocab_size)
        self.agreement = 0.0  # of the first draft with the target, in the last batches
        self._f = f
        self._lm_head = f.array(
            (read(LM_HEAD) if source.has(LM_HEAD) else embedding)[self.vocabulary]
        )
        weights = initial_weights(architecture, frozen, passages, config.seed)
        self._student = Student(f, architecture, frozen, weights)
        self._optimizer = Optimizer(f, self._student.weights)
        self._batch_tokens = 8192 if spec.backend.device == "cuda" else 1536
        self._rng = random.Random(config.seed)

    @property
    def steps(self) -> int:
        return self._optimizer.steps

    def weights(self) -> dict[str, HostArray]:
        return {
            name: self._f.to_float32_numpy(weight) for name, weight in self._student.weights.items()
        }

    def batches(self, passages: Sequence[Passage]) -> Iterator[list[Passage]]:
        """Yields batches forever. A batch's passages have similar lengths, to save padding."""
        while passages:
            batches: list[list[Passage]] = [[]]
            for passage in sorted(passages, key=lambda p: len(p.tokens) + 12 * self._rng.random()):
                if (len(batches[-1]) + 1) * len(passage.tokens) > self._batch_tokens:
                    batches.append([])
                batches[-1].append(passage)
            yield from self._rng.sample(batches, len(batches))

    def train_step(self, batch: Sequence[Passage], progress: float) -> None:
        """One optimizer step. `progress` runs from 0 to 1 over the training."""
        loss, depths = 0, 1 if progress < _SECOND_DRAFT_FROM else 2
        for depth, prediction in enumerate(self._student.predict(batch, depths)):
            gradient, agreement = self._loss_gradient(prediction)
            loss = (prediction.states * gradient).sum() * (0.5**depth / self._batch_tokens) + loss
            if depth == 0:
                self.agreement += (agreement - self.agreement) / min(self.steps + 1, 10)
        schedule = min((self.steps + 1) / 5, 1, 1.5 * max(1 - progress, 0))
        self._optimizer.step(loss, schedule * _LEARNING_RATE / self._lm_head.shape[1])

    def _loss_gradient(self, prediction: Prediction) -> tuple[Array, float]:
        """The loss's gradient with respect to the head's states, and the share of drafts that
        agree with the target. It is written by hand, which saves a log-softmax."""
        f, states = self._f, prediction.states.detach()
        target_states = f.array(prediction.target_states)
        head_logits, target_logits = (
            f.matmul(x, self._lm_head, True) for x in (states, target_states / _TEMPERATURE)
        )
        gradient = f.matmul(f.softmax(head_logits) - f.softmax(target_logits), self._lm_head)
        size = float(np.square(prediction.target_states).sum(-1).mean()) + 1e-6
        # Every eighth position is enough for the progress line.
        agrees = f.to_numpy(head_logits[::8].argmax(-1) == target_logits[::8].argmax(-1))
        state_gradient = (states - target_states) * (2 * _STATE_WEIGHT / size)
        return gradient + state_gradient, float(agrees.mean())

    def acceptance(self, passage: Passage) -> Acceptance:
        """The passage must be the model's own greedy output."""
        f, tokens = self._f, passage.tokens[passage.start + 1 :].tolist()
        first, second = (
            self.vocabulary[
                f.to_numpy(f.matmul(prediction.states.detach(), self._lm_head, True).argmax(-1))
            ]
            for prediction in self._student.predict([passage], 2)
        )
        total, position = Acceptance(), 0
        while position + 1 < len(tokens):
            first_accepted = int(first[position] == tokens[position])
            second_accepted = int(first_accepted and second[position] == tokens[position + 1])
            total += Acceptance(1, first_accepted, second_accepted)
            position += 1 + first_accepted + second_accepted
        return total


def _most_frequent_tokens(
    passages: Sequence[Passage], vocab_size: int, size: int | None
) -> HostArray:
    """The draft vocabulary. Ties go to low ids, since tokenizers number common tokens first."""
    counts = np.bincount(np.concatenate([p.tokens for p in passages]), minlength=vocab_size)
    ranked = np.argsort(-counts, kind="stable")
    return np.sort(ranked[: size or max(vocab_size // 6, 4096)]).astype(np.int32)
