"""A model's config.json, as older and newer versions of transformers save it."""

from pathlib import Path
from typing import Any, ClassVar, Self

from pydantic import (
    BaseModel,
    ConfigDict,
    PositiveFloat,
    PositiveInt,
    ValidationError,
    ValidationInfo,
    field_validator,
)

from tandem.core.errors import TandemError, first_validation_error
from tandem.core.files import read_json
from tandem.core.json_types import JsonObject

FULL_ATTENTION = "full_attention"
# Far above any published model's, so that a mistyped size fails before anything is built for it.
_SIZE_LIMITS = {
    **dict.fromkeys(("num_hidden_layers", "depth"), 1 << 10),
    **dict.fromkeys(("num_attention_heads", "num_key_value_heads", "head_dim"), 1 << 12),
    **dict.fromkeys(("num_experts", "num_local_experts", "n_routed_experts"), 1 << 14),
    "moe_num_experts": 1 << 14,
    **dict.fromkeys(("hidden_size", "intermediate_size", "moe_intermediate_size"), 1 << 20),
    "vocab_size": 1 << 22,
}


class ModelFile(BaseModel):
    """Typed settings from one of a model's JSON files. Null means the same as absent."""

    model_config = ConfigDict(frozen=True, allow_inf_nan=False)
    # The exceptions: keys that null switches off, and absence leaves at their defaults.
    zero_if_null: ClassVar[tuple[str, ...]] = ()

    @classmethod
    def parse(cls, settings: dict[str, Any], source: object) -> Self:
        off = {key: 0 for key in cls.zero_if_null if key in settings}
        try:
            return cls.model_validate(off | {k: v for k, v in settings.items() if v is not None})
        except ValidationError as error:
            raise TandemError("{}: {} {}".format(source, *first_validation_error(error))) from None

    @field_validator(*_SIZE_LIMITS, check_fields=False)
    @classmethod
    def _check_size(cls, value: object, info: ValidationInfo) -> object:
        if isinstance(value, int) and value > (limit := _SIZE_LIMITS[str(info.field_name)]):
            raise ValueError(f"the limit is {limit:,}")
        return value


class ModelConfig(ModelFile):
    """The keys that the supported families share. Each family's file sets its own defaults."""

    # The types of layer that may have an entry of their own in rope_parameters.
    rope_layer_types: ClassVar[tuple[str, ...]] = ()

    vocab_size: PositiveInt
    hidden_size: PositiveInt
    intermediate_size: PositiveInt
    num_hidden_layers: PositiveInt
    num_attention_heads: PositiveInt
    num_key_value_heads: PositiveInt | None = None
    head_dim: PositiveInt | None = None
    max_position_embeddings: PositiveInt = 2048
    rms_norm_eps: PositiveFloat = 1e-6
    hidden_act: str = "silu"
    tie_word_embeddings: bool = False
    rope_theta: PositiveFloat = 10000.0
    rope_scaling: JsonObject = {}
    rope_parameters: JsonObject = {}
    original_max_position_embeddings: PositiveInt | None = None
    partial_rotary_factor: float = 1.0
    use_sliding_window: bool = False
    quantization_config: JsonObject = {}

    @property
    def kv_heads(self) -> int:
        return self.num_key_value_heads or self.num_attention_heads

    @property
    def head_size(self) -> int:
        return self.head_dim or self.hidden_size // self.num_attention_heads


def text_settings(settings: dict[str, Any]) -> dict[str, Any]:
    """The decoder's part of a config.json that may also describe a vision tower."""
    nested = settings.get("text_config")
    if not isinstance(nested, dict):
        return settings
    return nested | {
        k: settings[k] for k in ("tie_word_embeddings", "quantization_config") if k in settings
    }


class _EndTokens(ModelFile):
    eos_token_id: list[int] | int = []


def end_tokens(settings: dict[str, Any], source: object) -> frozenset[int]:
    named = _EndTokens.parse(settings, source).eos_token_id
    return frozenset(named if isinstance(named, list) else [named])


def image_settings(folder: Path) -> dict[str, Any]:
    """How the model wants its images. transformers 5 nests what 4 saved in a file of its own."""
    nested = read_json(folder / "processor_config.json").get("image_processor")
    return nested if isinstance(nested, dict) else read_json(folder / "preprocessor_config.json")
