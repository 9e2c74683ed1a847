"""RoPE's settings and frequencies, and the ways of scaling them for longer contexts."""

import math
from typing import Annotated, Any, Literal

import numpy as np
from numpy.typing import NDArray
from pydantic import Field, PositiveFloat, PositiveInt

from tandem.core.errors import TandemError
from tandem.core.model_config import FULL_ATTENTION, ModelConfig, ModelFile


class RopeConfig(ModelFile):
    rope_type: Literal["default", "linear", "llama3", "yarn", "longrope", "proportional"] = (
        "default"
    )
    rope_theta: PositiveFloat
    partial_rotary_factor: Annotated[float, Field(gt=0, le=1)]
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
    # longrope
    short_factor: tuple[PositiveFloat, ...] = ()
    long_factor: tuple[PositiveFloat, ...] = ()
    uses_long_factor: bool = False  # see `for_max_length`

    @classmethod
    def of(cls, model: ModelConfig, layer_type: str = FULL_ATTENTION) -> "RopeConfig":
        """transformers 4 saves rope_theta and rope_scaling; 5 saves both in rope_parameters, which
        may have an entry for each type of layer."""
        parameters, given = _parameters_of(model, layer_type)
        defaults = {
            "rope_type": given.get("type"),
            "rope_theta": parameters.get("rope_theta", model.rope_theta),
            "partial_rotary_factor": (
                parameters.get("partial_rotary_factor", model.partial_rotary_factor)
            ),
            "original_max_position_embeddings": (
                model.original_max_position_embeddings or model.max_position_embeddings
            ),
        }
        rope = cls.parse(defaults | given, "config.json")
        if rope.rope_type == "longrope":
            for key in ("short_factor", "long_factor"):
                if key not in given:
                    raise TandemError(f"config.json: rope_type 'longrope' needs a {key}")
            for key in ("short_mscale", "long_mscale"):
                if key in given:
                    raise TandemError(f"config.json: RoPE's {key} is not supported")
        if rope.rope_type in ("yarn", "longrope") and "factor" not in given:
            factor = model.max_position_embeddings / rope.original_max_position_embeddings
            rope = rope.model_copy(update={"factor": factor})
        if rope.rope_type in ("linear", "llama3") and "factor" not in given:
            raise TandemError(f"config.json: rope_type {rope.rope_type!r} needs a factor")
        if rope.rope_type == "yarn" and rope.rope_theta <= 1:
            raise TandemError(
                f"config.json: rope_type 'yarn' needs a rope_theta above 1; got {rope.rope_theta:g}"
            )
        return rope.for_max_length(model.max_position_embeddings)

    def for_max_length(self, max_length: int) -> "RopeConfig":
        """Long RoPE as an engine runs it whose requests may be this long. transformers changes
        factors when a sequence outgrows the original context, which would void its cached keys."""
        is_long = (
            self.rope_type == "longrope" and max_length > self.original_max_position_embeddings
        )
        return self.model_copy(update={"uses_long_factor": is_long})

    def rotary_dim(self, head_dim: int) -> int:
        """The values at the start of a head that form pairs."""
        is_whole = self.rope_type == "proportional"  # its last pairs have a frequency of 0
        return head_dim if is_whole else int(head_dim * self.partial_rotary_factor)

    def unsupported_features(self, head_dim: int) -> dict[str, bool]:
        dim = self.rotary_dim(head_dim)
        factors = {"short_factor": self.short_factor, "long_factor": self.long_factor}
        return {
            f"a partial_rotary_factor that rotates {dim} of a head's {head_dim} values": (
                dim < head_dim and (dim % 2 != 0 or dim == 0)
            ),
            **{
                f"a {name} of {len(values)} numbers for RoPE's {dim // 2} pairs": (
                    self.rope_type == "longrope" and len(values) != dim // 2
                )
                for name, values in factors.items()
            },
        }

    def max_length(self, max_position_embeddings: int) -> int:
        """Linear scaling and YaRN are often switched on without raising the stated limit."""
        if self.rope_type in ("linear", "yarn"):
            scaled = int(self.original_max_position_embeddings * self.factor)
            return max(max_position_embeddings, scaled)
        return max_position_embeddings

    def default_length(self, max_position_embeddings: int) -> int:
        """As in vLLM, long RoPE keeps to the original context, where its short factors apply."""
        if self.rope_type == "longrope":
            return min(self.original_max_position_embeddings, max_position_embeddings)
        return self.max_length(max_position_embeddings)

    def frequencies(self, head_dim: int) -> NDArray[np.float32]:
        """Radians per position for each pair. Every kind slows some pairs down."""
        dim = self.rotary_dim(head_dim)
        unscaled = self.rope_theta ** (-np.arange(0, dim, 2) / dim)
        if self.rope_type == "longrope":
            factors = self.long_factor if self.uses_long_factor else self.short_factor
            return (unscaled / np.array(factors)).astype(np.float32)
        if self.rope_type == "proportional":
            unscaled[int(self.partial_rotary_factor * dim // 2) :] = 0
        if self.rope_type == "llama3":
            turns = self.original_max_position_embeddings * unscaled / (2 * math.pi)
            slowed = 1 - _ramp(turns, self.low_freq_factor, self.high_freq_factor)
        elif self.rope_type == "yarn":
            slowed = _ramp(np.arange(dim / 2), *self._yarn_range(dim))
        else:
            slowed = np.full_like(unscaled, self.rope_type != "default")
        return (unscaled * (1 - slowed + slowed / self.factor)).astype(np.float32)

    def scale(self) -> float:
        """The factor by which YaRN and long RoPE scale the pairs of queries and keys."""
        if self.rope_type not in ("yarn", "longrope"):
            return 1.0
        if self.attention_factor is not None:
            return self.attention_factor
        if self.rope_type == "longrope":
            original = max(self.original_max_position_embeddings, 2)
            return math.sqrt(1 + math.log(max(self.factor, 1), original))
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


def _parameters_of(model: ModelConfig, layer_type: str) -> tuple[dict[str, Any], dict[str, Any]]:
    """A layer's rope_parameters, and the settings that hold for it, both without nulls. Beside
    entries for types of layers, a plain rope_scaling is for full attention alone."""

    def has_entries(settings: dict[str, Any]) -> bool:
        return any(isinstance(value, dict) for value in settings.values())

    def entry(settings: dict[str, Any]) -> dict[str, Any]:
        own = settings.get(layer_type) if has_entries(settings) else settings
        if not isinstance(own, dict):
            raise TandemError(f"config.json: rope_parameters has no entry for {layer_type!r}")
        return {key: value for key, value in own.items() if value is not None}

    parameters, scaling = entry(model.rope_parameters), model.rope_scaling
    is_for_others = has_entries(model.rope_parameters) and layer_type != FULL_ATTENTION
    if not scaling or (is_for_others and not has_entries(scaling)):
        return parameters, parameters
    return parameters, entry(scaling)


def _ramp(x: NDArray[np.float64], low: float, high: float) -> NDArray[np.float64]:
    return np.clip((x - low) / (high - low or 1e-3), 0, 1)
