"""Text handling that a model family's own code has, and that its checkpoint does not state."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from tandem.core.model_files import ModelFiles
from tandem.core.reasoning import (
    GEMMA4_MARKS,
    GLM_MARKS,
    HARMONY_MARKS,
    MISTRAL_MARKS,
    THINK_MARKS,
    ReasoningMarks,
)


@dataclass(frozen=True)
class FamilyDefaults:
    reasoning: ReasoningMarks = THINK_MARKS
    bos_before_chat: bool = False  # even if the template writes none
    tokenizer_defaults: Mapping[str, object] = field(default_factory=dict)  # for TokenizerConfig

    @staticmethod
    def for_model(files: ModelFiles) -> "FamilyDefaults":
        """Goes by model_type, not by the vocabulary: many have an [unused16] that means nothing."""
        return _BY_MODEL_TYPE.get(str(files.config.get("model_type")), FamilyDefaults())


# `legacy`: both families' tokenizers encode each run between special tokens as a new text.
_OPENPANGU = FamilyDefaults(
    reasoning=ReasoningMarks("[unused16]", "[unused17]"),
    bos_before_chat=True,
    tokenizer_defaults={"bos_token": "<s>", "legacy": True},
)
_ERNIE_VL = FamilyDefaults(tokenizer_defaults={"add_bos_token": False, "legacy": True})
_QWEN = FamilyDefaults(tokenizer_defaults={"tokenizer_class": "Qwen2Tokenizer"})

_BY_MODEL_TYPE = {
    **dict.fromkeys(("qwen2", "qwen3", "qwen3_moe", "qwen3_next"), _QWEN),
    **dict.fromkeys(("qwen3_vl", "qwen3_vl_moe"), _QWEN),
    **dict.fromkeys(
        ("mistral", "mistral3", "ministral3", "mixtral"), FamilyDefaults(MISTRAL_MARKS)
    ),
    **dict.fromkeys(
        ("gemma4", "gemma4_text", "gemma4_unified", "gemma4_unified_text"),
        FamilyDefaults(GEMMA4_MARKS),
    ),
    "glm4_moe": FamilyDefaults(GLM_MARKS),
    "gpt_oss": FamilyDefaults(HARMONY_MARKS),
    "kimi_k2": FamilyDefaults(tokenizer_defaults={"tokenizer_class": "TikTokenTokenizer"}),
    "pangu_ultra_moe": _OPENPANGU,
    "ernie4_5_vl_moe": _ERNIE_VL,
    "ernie4_5_moe_vl": _ERNIE_VL,
}
