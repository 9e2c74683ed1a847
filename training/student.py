"""The head of models/mtp.py once more, in a form that can be differentiated."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from tandem.models.architecture import Architecture
from tandem.models.loader.mtp_weights import BLOCK, EMBEDDING_NORM, HIDDEN_NORM, PROJECTION
from tandem.ops.device import HostArray
from tandem.ops.tensor_library import Array
from tandem.training.autograd import Framework
from tandem.training.student_layers import (
    Cache,
    Parameters,
    rms_normalize,
    student_attention,
    student_mlp,
)
from tandem.training.teacher import Passage


@dataclass(frozen=True)
class FrozenWeights:
    """The target's weights that the head uses but does not train, in float32."""

    embedding: HostArray  # [vocab, hidden]
    final_norm: HostArray  # [hidden], as it is stored


@dataclass(frozen=True)
class Prediction:
    """The head's states at one depth of drafting, for the positions that count."""

    states: Array  # [count, hidden]
    target_states: HostArray  # [count, hidden]


class Student:
    def __init__(
        self,
        framework: Framework,
        architecture: Architecture,
        frozen: FrozenWeights,
        weights: dict[str, HostArray],
    ) -> None:
        self.weights = {name: framework.variable(framework.array(w)) for name, w in weights.items()}
        self._f = framework
        self._architecture, self._config = architecture, architecture.config
        self._parameters = Parameters(framework, self.weights)
        self._embedding = frozen.embedding
        self._final_gains = framework.array(frozen.final_norm + architecture.norm_offset)
        self._attention = student_attention(self._parameters, architecture.mixers[-1])

    def predict(self, passages: Sequence[Passage], depths: int) -> Iterator[Prediction]:
        """Drafts from every position at once, and feeds in the passage's tokens as the drafts.

        Origin i starts from the target's state i. At depth d, from 0, it is in cache slot
        i + 1 + d, and sees the first-depth entries up to its origin and its own since.
        """
        count, length = len(passages), max(len(passage.tokens) for passage in passages)
        origins, hidden = length - 1, self._config.hidden_size
        tokens, has_loss = np.zeros((2, count, origins + depths), np.int32)
        states = np.zeros((count, origins + depths, hidden), np.float32)
        for row, passage in enumerate(passages):
            size = len(passage.tokens)
            tokens[row, :size], states[row, :size] = passage.tokens, passage.states
            has_loss[row, passage.start : size] = True

        previous = self._f.array(states[:, :origins].reshape(-1, hidden))
        cache: Cache = []
        for depth in range(depths):
            slots = slice(depth + 1, depth + 1 + origins)
            previous = self._layer(tokens[:, slots], previous, cache)
            mask = has_loss[:, slots] & has_loss[:, 1:length] == 1
            chosen = previous[self._f.array(np.flatnonzero(mask))]
            yield Prediction(chosen, states[:, slots][mask])

    def _layer(self, tokens: HostArray, previous: Array, cache: Cache) -> Array:
        """Arrays between the sublayers are [passages * origins, hidden]."""
        model, parameters = self._architecture, self._parameters
        embedded = self._f.array(self._embedding[tokens.reshape(-1)] * model.embedding_scale)
        halves = [self._norm(embedded, EMBEDDING_NORM), self._norm(previous, HIDDEN_NORM)]
        x = parameters.linear(self._f.concat(halves), PROJECTION)
        norms, middle = model.norm_names, len(model.norm_names) // 2
        attention = partial(self._attention, passages=len(tokens), cache=cache)
        x = x + self._branch(attention, x, *norms[:middle])
        x = x + self._branch(partial(student_mlp, parameters, model), x, *norms[middle:])
        if model.layer_scalar:
            x = x * self.weights[f"{BLOCK}.layer_scalar"]
        return rms_normalize(x, self._config.rms_norm_eps) * self._final_gains

    def _branch(
        self, sublayer: Callable[[Array], Array], x: Array, before: str, after: str | None = None
    ) -> Array:
        y = sublayer(self._norm(x, f"{BLOCK}.{before}"))
        return self._norm(y, f"{BLOCK}.{after}") if after else y

    def _norm(self, x: Array, name: str) -> Array:
        eps, offset = self._config.rms_norm_eps, self._architecture.norm_offset
        return self._parameters.norm(x, name, eps, offset)
