"""Chooses the multimodal processor by the checkpoint's model_type."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from tandem.core.files import read_json
from tandem.media.processors.base import MultiModalProcessor


def load_processor(
    folder: Path, has_token: Callable[[str], bool]
) -> MultiModalProcessor[Any] | None:
    """None for a model that takes only text, which then imports no processor."""
    match read_json(folder / "config.json").get("model_type"):
        case "idefics3":
            from tandem.media.processors.idefics3 import Idefics3Processor

            return Idefics3Processor(folder)
        case "ernie4_5_vl_moe" | "ernie4_5_moe_vl":  # transformers' name, and Baidu's
            from tandem.media.processors.ernie4_5_vl import ErnieVLProcessor

            return ErnieVLProcessor(folder, has_token)
    return None
