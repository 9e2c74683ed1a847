"""Chooses the multimodal processor by the checkpoint's model_type."""

from collections.abc import Callable
from typing import Any

from tandem.core.model_files import ModelFiles
from tandem.media.processors.base import MultiModalProcessor


def load_processor(
    files: ModelFiles, has_token: Callable[[str], bool]
) -> MultiModalProcessor[Any] | None:
    """None for a model that takes only text, which then imports no processor."""
    match files.config.get("model_type"):
        case "idefics3":
            from tandem.media.processors.idefics3 import Idefics3Processor

            return Idefics3Processor(files)
        case "ernie4_5_vl_moe" | "ernie4_5_moe_vl":  # transformers' name, and Baidu's
            from tandem.media.processors.ernie4_5_vl import ErnieVLProcessor

            return ErnieVLProcessor(files, has_token)
        case "qwen3_vl" | "qwen3_vl_moe" | "qwen3_5" | "qwen3_5_moe":
            from tandem.media.processors.qwen3_vl import Qwen3VLProcessor

            return Qwen3VLProcessor(files)
        case "gemma3":
            from tandem.media.processors.gemma3 import Gemma3Processor

            return Gemma3Processor(files)
        case "gemma4" | "gemma4_unified" if files.config.get("vision_config") is not None:
            from tandem.media.processors.gemma4 import Gemma4Processor

            return Gemma4Processor(files, has_token)
    return None
