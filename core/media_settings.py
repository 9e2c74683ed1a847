"""The settings about images and videos, which are part of an engine's."""

import json
import os
import re
from collections.abc import Mapping
from pathlib import Path

from pydantic import BaseModel, ConfigDict, Field, field_validator


class MediaSettings(BaseModel):
    """Which images and videos a request may bring. Lists are text, as flags and YAML give them."""

    model_config = ConfigDict(frozen=True)

    limit_mm_per_prompt: str = Field(
        default="image=32,video=4", description="Maximum images and videos in one request."
    )
    allowed_media_domains: str = Field(
        default="", description="The hosts that image and video URLs may name, with commas."
    )
    allowed_local_media_path: Path | None = Field(
        default=None, description="The folder that file:// URLs may read from."
    )

    @property
    def media_counts(self) -> dict[str, int]:
        default = MediaSettings.model_fields["limit_mm_per_prompt"].default
        pairs = (pair.split("=") for pair in f"{default},{self.limit_mm_per_prompt}".split(","))
        return {kind: int(count) for kind, count in pairs}

    @property
    def media_hosts(self) -> frozenset[str]:
        return frozenset(self.allowed_media_domains.split(",")) - {""}

    @field_validator("limit_mm_per_prompt", mode="before")
    @classmethod
    def _as_pairs(cls, counts: object) -> str:
        """Also accepts the JSON that vLLM takes."""
        text = json.dumps(dict(counts), default=str) if isinstance(counts, Mapping) else str(counts)
        text = re.sub(r"""[\s{}"']""", "", text).replace(":", "=")
        if not re.fullmatch(r"((image|video)=[0-9]{1,4}(,(?!$)|$))+", text):
            raise ValueError('it must be like image=8,video=1 or {"image": 8}')
        return text

    @field_validator("allowed_media_domains", mode="before")
    @classmethod
    def _as_hosts(cls, hosts: object) -> str:
        text = ",".join(map(str, hosts if isinstance(hosts, list | tuple | set) else [hosts or ""]))
        names = [name.strip("[]") for name in re.findall(r"[^\s,]+", text.lower())]
        if not all(re.fullmatch(r"[\w.-]+|[0-9a-f]*:[0-9a-f]*:[0-9a-f:.]*", n) for n in names):
            raise ValueError("it takes host names, with no scheme, port, path or wildcard")
        return ",".join(names)

    @field_validator("allowed_local_media_path", mode="before")
    @classmethod
    def _make_absolute(cls, path: object) -> object:
        """Makes the path absolute, since an ingress has another working directory."""
        if path == "":
            raise ValueError("it must name a folder")
        return os.path.abspath(os.path.expanduser(path)) if isinstance(path, str | Path) else path
