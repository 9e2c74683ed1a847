"""Text handling that a model family's own code has, and that its checkpoint does not state."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from tandem.core.files import read_json


@dataclass(frozen=True)
class FamilyDefaults:
    reasoning_tags: tuple[str, str] = ("<think>", "</think>")  # opening and closing
    bos_before_chat: bool = False  # even if the template writes none
    tokenizer_defaults: Mapping[str, object] = field(default_factory=dict)  # for TokenizerConfig

    @staticmethod
    def for_model(folder: Path) -> "FamilyDefaults":
        """Goes by model_type, not by the vocabulary: many have an [unused16] that means nothing."""
        model_type = str(read_json(folder / "config.json").get("model_type"))
        return _BY_MODEL_TYPE.get(model_type, FamilyDefaults())


# `legacy`: both families' tokenizers encode each run between special tokens as a new text.
_OPENPANGU = FamilyDefaults(
    reasoning_tags=("[unused16]", "[unused17]"),
    bos_before_chat=True,
    tokenizer_defaults={"bos_token": "<s>", "legacy": True},
)
_ERNIE_VL = FamilyDefaults(tokenizer_defaults={"add_bos_token": False, "legacy": True})

_BY_MODEL_TYPE = {
    "pangu_ultra_moe": _OPENPANGU,
    "ernie4_5_vl_moe": _ERNIE_VL,
    "ernie4_5_moe_vl": _ERNIE_VL,
}
