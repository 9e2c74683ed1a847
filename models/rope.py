"""RoPE's settings and frequencies, with linear, Llama 3 and YaRN scaling for longer contexts."""

import math
from typing import Literal

import numpy as np
from numpy.typing import NDArray
from pydantic import PositiveFloat, PositiveInt

from tandem.core.errors import TandemError
from tandem.core.model_config import ModelConfig, ModelFile


class RopeConfig(ModelFile):
    rope_type: Literal["default", "linear", "llama3", "yarn"] = "default"
    rope_theta: PositiveFloat
    partial_rotary_factor: float
    factor: PositiveFloat = 1.0
    original_max_position_embeddings: PositiveInt
    # llama3
    low_freq_factor: PositiveFloat = 1.0
    high_freq_factor: PositiveFloat = 4.0
    # yarn
    beta_fast: PositiveFloat = 32.0
    beta_slow: PositiveFloat = 1.0
    truncate: bool = True
    attention_factor: float | None = None
    mscale: float = 0.0
    mscale_all_dim: float = 0.0

    @classmethod
    def of(cls, model: ModelConfig) -> "RopeConfig":
        """transformers 4 saves rope_theta and rope_scaling; 5 saves both in rope_parameters."""
        given = model.rope_scaling or model.rope_parameters
        given = {key: value for key, value in given.items() if value is not None}
        defaults = {
            "rope_type": given.get("type"),
            "rope_theta": model.rope_parameters.get("rope_theta") or model.rope_theta,
            "partial_rotary_factor": model.partial_rotary_factor,
            "original_max_position_embeddings": (
                model.original_max_position_embeddings or model.max_position_embeddings
            ),
        }
        rope = cls.parse(defaults | given, "config.json")
        if rope.partial_rotary_factor != 1:
            raise TandemError("config.json: a partial_rotary_factor other than 1 is not supported")
        if rope.rope_type == "yarn" and "factor" not in given:
            factor = model.max_position_embeddings / rope.original_max_position_embeddings
            return rope.model_copy(update={"factor": factor})
        if rope.rope_type != "default" and "factor" not in given:
            raise TandemError(f"config.json: rope_type {rope.rope_type!r} needs a factor")
        return rope

    def max_length(self, max_position_embeddings: int) -> int:
        """Linear scaling and YaRN are often switched on without raising the stated limit."""
        if self.rope_type in ("linear", "yarn"):
            scaled = int(self.original_max_position_embeddings * self.factor)
            return max(max_position_embeddings, scaled)
        return max_position_embeddings

    def frequencies(self, head_dim: int) -> NDArray[np.float32]:
        """Radians per position for each pair. Every kind slows some pairs down by `factor`."""
        unscaled = self.rope_theta ** (-np.arange(0, head_dim, 2) / head_dim)
        if self.rope_type == "llama3":
            turns = self.original_max_position_embeddings * unscaled / (2 * math.pi)
            slowed = 1 - _ramp(turns, self.low_freq_factor, self.high_freq_factor)
        elif self.rope_type == "yarn":
            slowed = _ramp(np.arange(head_dim / 2), *self._yarn_range(head_dim))
        else:
            slowed = np.full_like(unscaled, self.rope_type == "linear")
        return (unscaled * (1 - slowed + slowed / self.factor)).astype(np.float32)

    def scale(self) -> float:
        """The factor by which YaRN scales queries and keys."""
        if self.rope_type != "yarn":
            return 1.0
        if self.attention_factor is not None:
            return self.attention_factor
        growth = 0.1 * math.log(max(self.factor, 1))
        if self.mscale and self.mscale_all_dim:
            return (1 + growth * self.mscale) / (1 + growth * self.mscale_all_dim)
        return 1 + growth

    def latent_score_scale(self) -> float:
        """YaRN's factor on latent attention's scores, since only part of each head is rotated."""
        if self.rope_type == "default":
            return 1.0
        return (1 + 0.1 * math.log(max(self.factor, 1)) * self.mscale_all_dim) ** 2

    def _yarn_range(self, head_dim: int) -> tuple[float, float]:
        """The pairs that make beta_fast and beta_slow turns over the original context."""
        radians = self.original_max_position_embeddings / (2 * math.pi)
        low, high = (
            head_dim / 2 * math.log(radians / turns, self.rope_theta)
            for turns in (self.beta_fast, self.beta_slow)
        )
        if self.truncate:
            low, high = math.floor(low), math.ceil(high)
        return max(low, 0), min(high, head_dim - 1)


def _ramp(x: NDArray[np.float64], low: float, high: float) -> NDArray[np.float64]:
    return np.clip((x - low) / (high - low or 1e-3), 0, 1)
