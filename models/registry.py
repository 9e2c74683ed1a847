"""Which file serves which model."""

from pathlib import Path

from tandem.core.errors import TandemError, short_repr
from tandem.core.files import read_json
from tandem.core.model_config import image_settings
from tandem.models.architecture import Architecture
from tandem.models.families import (
    deepseek_v3,
    ernie4_5,
    ernie4_5_moe,
    ernie4_5_vl,
    idefics3,
    llama,
    pangu_ultra_moe,
    qwen2,
    qwen3,
    qwen3_moe,
)

_FAMILIES = {
    "llama": llama.describe,
    "qwen2": qwen2.describe,
    "qwen3": qwen3.describe,
    "qwen3_moe": qwen3_moe.describe,
    "ernie4_5": ernie4_5.describe,
    "ernie4_5_moe": ernie4_5_moe.describe,
    "deepseek_v3": deepseek_v3.describe,
    "pangu_ultra_moe": pangu_ultra_moe.describe,
}
_WITH_TOWERS = {
    "ernie4_5_vl_moe": ernie4_5_vl.describe,
    "ernie4_5_moe_vl": ernie4_5_vl.describe,
    "idefics3": idefics3.describe,
}


def read_architecture(folder: Path) -> Architecture:
    path = folder / "config.json"
    settings = read_json(path)
    family = settings.get("model_type")
    if not isinstance(family, str) or family not in _FAMILIES | _WITH_TOWERS:
        raise TandemError(
            f"{path}: model_type {short_repr(family)} is not supported; "
            f"these are: {', '.join([*_FAMILIES, *_WITH_TOWERS])}"
        )
    if family in _WITH_TOWERS:
        return _WITH_TOWERS[family](settings, image_settings(folder))
    return _FAMILIES[family](settings)
