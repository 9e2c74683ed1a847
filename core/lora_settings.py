"""The settings for LoRA adapters."""

import json
from typing import Any

from pydantic import BaseModel, Field

from tandem.core.errors import short_repr

DEFAULT_MAX_RANK = 16
MAX_RANK = 512  # what a thread block of csrc/cuda/lora.cu has room for
MAX_NAME_LENGTH = 256


class LoraSettings(BaseModel):
    enable_lora: bool = Field(default=False, description="Keep room for LoRA adapters.")
    max_loras: int = Field(
        default=8,
        ge=1,
        le=1024,
        description="Adapters on each device, and so in one step. Others wait in host memory.",
    )
    max_lora_rank: int | None = Field(
        default=None,
        ge=1,
        le=MAX_RANK,
        description="The highest rank of an adapter. Default: 16, or what those at launch need.",
    )


def check_adapter_name(name: str) -> str:
    if not (0 < len(name) <= MAX_NAME_LENGTH and name.isprintable()):
        raise ValueError(f"a name has 1 to {MAX_NAME_LENGTH} printable characters")
    return name


def parse_lora_modules(given: object) -> tuple[str, ...]:
    """Each as NAME=PATH. One may also be an object with a name and a path, or its JSON."""
    modules: dict[str, str] = {}
    for each in given if isinstance(given, list | tuple) else [given]:
        name, path = _name_and_path(each)
        if "=" in check_adapter_name(name) or name in modules:
            raise ValueError(f"the name {short_repr(name)} is repeated, or has a =")
        modules[name] = path
    return tuple(f"{name}={path}" for name, path in modules.items())


def _name_and_path(given: Any) -> tuple[str, str]:
    fields = json.loads(given) if isinstance(given, str) and given.startswith("{") else given
    if isinstance(fields, str):
        fields = dict(zip(("name", "path"), fields.split("=", 1), strict=False))
    name, path = (fields.get(key) if isinstance(fields, dict) else None for key in ("name", "path"))
    if not (isinstance(name, str) and isinstance(path, str) and path):
        raise ValueError('each must be NAME=PATH, or {"name": NAME, "path": PATH}')
    return name, path
