"""PEFT's adapter_config.json: the ranks and scales, and the variants that are no plain LoRA."""

import math
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, Self, TypeVar

from pydantic import BaseModel, ConfigDict, PositiveInt, ValidationError, field_validator

from tandem.core.errors import TandemError, first_validation_error, short_repr
from tandem.core.files import read_json
from tandem.core.foreign_checkpoints import PEFT_CONFIG

Value = TypeVar("Value")

MERGE = "merge it into its base with PEFT's merge_and_unload(), and serve that"
_UNAPPLIED = {
    "use_dora": "DoRA",
    "modules_to_save": "whole modules",
    "trainable_token_indices": "trained embeddings",
    "target_parameters": "experts or other bare parameters",
    "layer_replication": "repeated layers",
    "lora_bias": "biases",
    "alora_invocation_tokens": "activated LoRA",
}
# PEFT names each further variant's key use_X or X_config. These affect only training.
_TRAINING_ONLY = {"use_rslora", "megatron_config", "eva_config", "loftq_config", "lora_ga_config"}
_TRAINING_ONLY |= {"corda_config", "astra_config", "velora_config", "runtime_config"}
# Others, such as PiSSA, OLoRA and LoftQ, also change the base's weights.
_PLAIN_STARTS = (None, True, False, "gaussian", "eva", "orthogonal", "mica")


class PeftConfig(BaseModel):
    """With PEFT's defaults."""

    model_config = ConfigDict(frozen=True, allow_inf_nan=False)

    base_model_name_or_path: str | None = None
    revision: str | None = None  # of the base
    r: PositiveInt = 8
    lora_alpha: float = 8
    use_rslora: bool = False
    rank_pattern: dict[str, PositiveInt] = {}
    alpha_pattern: dict[str, float] = {}
    target_modules: list[str] | str | None = None  # names, or one regular expression
    exclude_modules: list[str] | str | None = None
    layers_to_transform: list[int] | int | None = None

    @classmethod
    def read(cls, folder: Path) -> Self:
        settings = read_json(path := folder / PEFT_CONFIG)
        if unapplied := next(_unapplied(settings), None):
            raise TandemError(f"{path} has {unapplied}, which Tandem does not apply; {MERGE}")
        try:
            return cls(**{key: value for key, value in settings.items() if value is not None})
        except ValidationError as error:
            raise TandemError("{}: {} {}".format(path, *first_validation_error(error))) from None

    @property
    def max_rank(self) -> int:
        return max([self.r, *self.rank_pattern.values()])

    @property
    def covers_all_layers(self) -> bool:
        """Whether it names its modules by kind alone."""
        targets = self.target_modules
        is_by_kind = isinstance(targets, list) and not re.search(r"\d", "".join(targets))
        return is_by_kind and not self.exclude_modules and self.layers_to_transform in (None, [])

    def rank_of(self, module: str) -> int:
        """`module` is the name in the base model, as transformers has it."""
        return _first_match(self.rank_pattern, module, self.r)

    def scale_of(self, module: str) -> float:
        rank, alpha = (
            self.rank_of(module),
            _first_match(self.alpha_pattern, module, self.lora_alpha),
        )
        return alpha / (math.sqrt(rank) if self.use_rslora else rank)

    @field_validator("rank_pattern", "alpha_pattern")
    @classmethod
    def _has_valid_patterns(cls, patterns: dict[str, Value]) -> dict[str, Value]:
        for pattern in patterns:
            try:
                _compile(pattern)
            except re.error as error:
                raise ValueError(
                    f"{short_repr(pattern)} is no regular expression: {error}"
                ) from None
        return patterns


def _unapplied(settings: Mapping[str, Any]) -> Iterator[str]:
    for key, allowed in ("peft_type", (None, "LORA")), ("bias", (None, "none")):
        if settings.get(key) not in allowed:
            yield f"{key} {short_repr(settings[key])}"
    start = settings.get("init_lora_weights")
    if (start.lower() if isinstance(start, str) else start) not in _PLAIN_STARTS:
        yield f"init_lora_weights {short_repr(start)} (a change to the base's own weights)"
    for key, value in settings.items():
        is_variant = key.startswith("use_") or key.endswith("_config")
        if value and key in _UNAPPLIED:
            yield f"{key} {short_repr(value)} ({_UNAPPLIED[key]})"
        elif value and is_variant and key not in _TRAINING_ONLY:
            yield f"the variant {short_repr(key)}"


def _compile(pattern: str) -> re.Pattern[str]:
    """A key matches the end of a name, from a dot on."""
    return re.compile(rf"(.*\.)?({pattern})$")


def _first_match(patterns: Mapping[str, Value], module: str, default: Value) -> Value:
    return next((v for key, v in patterns.items() if _compile(key).match(module)), default)
