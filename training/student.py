"""The head of models/mtp.py once more, in a form that can be differentiated."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from tandem.core.errors import TandemError
from tandem.models.architecture import Architecture
from tandem.models.loader.mtp_weights import BLOCK, EMBEDDING_NORM, HIDDEN_NORM, PROJECTION
from tandem.models.specs.attention import AttentionSpec
from tandem.models.specs.latent_attention import MLASpec
from tandem.ops.device import HostArray
from tandem.ops.tensor_library import Array
from tandem.training.autograd import Framework
from tandem.training.teacher import Passage

_ATTENTION = f"{BLOCK}.self_attn"


def check_trainable(architecture: Architecture) -> None:
    if isinstance(architecture.mixers[-1], MLASpec):
        raise TandemError(
            "this model's MTP head has latent attention, which `tandem train-mtp` cannot train; "
            "serve the head in its checkpoint with --speculative mtp, or use --speculative ngram"
        )


@dataclass(frozen=True)
class FrozenWeights:
    """The target's weights that the head uses but does not train, in float32."""

    embedding: HostArray  # [vocab, hidden]
    final_norm: HostArray  # [hidden]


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
        self._config = config = architecture.config
        self._embedding = frozen.embedding
        self._final_norm = framework.array(frozen.final_norm)
        attention = architecture.mixers[-1]
        assert isinstance(attention, AttentionSpec)
        rope, pairs = attention.rope, np.arange(config.head_size // 2)
        first, second = (
            (2 * pairs, 2 * pairs + 1) if attention.interleaved else (pairs, pairs + len(pairs))
        )
        self._rope_scale = rope.scale()
        self._frequencies = np.empty(config.head_size, np.float32)
        self._frequencies[first] = self._frequencies[second] = rope.frequencies(config.head_size)
        rotate_half = np.zeros((config.head_size,) * 2, np.float32)
        rotate_half[first, second], rotate_half[second, first] = 1, -1
        self._rotate_half = framework.array(rotate_half)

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
        cache: list[tuple[Array, Array]] = []
        for depth in range(depths):
            slots = slice(depth + 1, depth + 1 + origins)
            previous = self._layer(tokens[:, slots], previous, cache)
            mask = has_loss[:, slots] & has_loss[:, 1:length] == 1
            chosen = previous[self._f.array(np.flatnonzero(mask))]
            yield Prediction(chosen, states[:, slots][mask])

    def _layer(self, tokens: HostArray, previous: Array, cache: list[tuple[Array, Array]]) -> Array:
        """Arrays between the sublayers are [passages * origins, hidden]."""
        embedded = self._f.array(self._embedding[tokens.reshape(-1)])
        halves = [self._norm(embedded, EMBEDDING_NORM), self._norm(previous, HIDDEN_NORM)]
        x = self._linear(self._f.concat(halves), PROJECTION)
        x = x + self._attention(self._norm(x, f"{BLOCK}.input_layernorm"), len(tokens), cache)
        normed = self._norm(x, f"{BLOCK}.post_attention_layernorm")
        gate, up = (self._linear(normed, f"{BLOCK}.mlp.{part}_proj") for part in ("gate", "up"))
        x = x + self._linear(self._f.silu(gate) * up, f"{BLOCK}.mlp.down_proj")
        return self._rms_normalize(x) * self._final_norm

    def _attention(self, x: Array, count: int, cache: list[tuple[Array, Array]]) -> Array:
        f, size, origins = self._f, self._config.head_size, x.shape[0] // count
        angles = np.outer(np.arange(origins, dtype=np.float32) + 1 + len(cache), self._frequencies)
        cos, sin = (f.array(function(angles) * self._rope_scale) for function in (np.cos, np.sin))

        def heads(name: str) -> Array:
            """[passages, KV heads, heads that share one, origins, head size]"""
            y = self._linear(x, f"{_ATTENTION}.{name}_proj")
            y = y.reshape([count, origins, self._config.kv_heads, -1, size]).permute(0, 2, 3, 1, 4)
            y = y.contiguous()
            if f"{_ATTENTION}.{name}_norm.weight" in self.weights:
                y = self._norm(y, f"{_ATTENTION}.{name}_norm")
            if name == "v":
                return y
            rotated = f.matmul(y.reshape([-1, size]), self._rotate_half).reshape(y.shape)
            return y * cos + rotated * sin

        def grouped_matmul(a: Array, b: Array, transposed: bool) -> Array:
            a2, b2 = (y.reshape([*y.shape[:2], -1, y.shape[-1]]) for y in (a, b))
            return f.matmul(a2, b2, transposed).reshape([*a.shape[:-1], -1])

        queries = heads("q") / math.sqrt(size)
        cache.append((heads("k"), heads("v")))
        (keys, values), *later = cache
        causal_mask = f.array(np.triu(np.full((origins, origins), -1e9, np.float32), 1))
        scores = grouped_matmul(queries, keys, transposed=True) + causal_mask
        if later:
            scores = f.concat([scores, *((queries * k).sum(-1, keepdim=True) for k, _ in later)])
        probabilities = f.softmax(scores)
        out = grouped_matmul(probabilities[..., :origins], values, transposed=False)
        for index, (_, later_values) in enumerate(later, origins):
            out = out + probabilities[..., index : index + 1] * later_values
        out = out.permute(0, 3, 1, 2, 4).reshape([count * origins, -1])
        return self._linear(out, f"{_ATTENTION}.o_proj")

    def _linear(self, x: Array, name: str) -> Array:
        y = self._f.matmul(x, self.weights[f"{name}.weight"], transposed=True)
        return y + self.weights[f"{name}.bias"] if f"{name}.bias" in self.weights else y

    def _norm(self, x: Array, name: str) -> Array:
        return self._rms_normalize(x) * self.weights[f"{name}.weight"]

    def _rms_normalize(self, x: Array) -> Array:
        return x * ((x * x).mean(-1, keepdim=True) + self._config.rms_norm_eps).rsqrt()
