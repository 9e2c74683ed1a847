"""The settings that say where a model's files come from, and what overrides them."""

from pathlib import Path
from typing import Annotated

from pydantic import BaseModel, BeforeValidator, Field, field_validator

from tandem.core.generation_config import check_overrides
from tandem.core.json_types import JsonObject, parse_json, write_json
from tandem.core.reasoning import REASONING_PARSERS


def _parse_object(value: object) -> object:
    """A dict goes through JSON too, so that the setting has its own copy, of plain values."""
    if not isinstance(value, str | dict):
        return value
    try:
        return parse_json((value if isinstance(value, str) else write_json(value)).encode())
    except (TypeError, ValueError) as error:
        raise ValueError(f"it must be a JSON object ({error})") from None


def _as_text(value: object) -> object:
    return str(value) if isinstance(value, Path) else value


_JsonSetting = Annotated[JsonObject, BeforeValidator(_parse_object)]


class SourceSettings(BaseModel):
    revision: str | None = Field(
        default=None, min_length=1, description="A Hugging Face model's branch, tag or commit."
    )
    download_dir: Path | None = Field(
        default=None, description="Where downloads go. Default: Hugging Face's cache."
    )
    tokenizer: str | None = Field(
        default=None,
        min_length=1,
        description="A Hugging Face name or a folder with the tokenizer and the chat template. "
        "Default: MODEL.",
    )
    tokenizer_revision: str | None = Field(
        default=None, min_length=1, description="The tokenizer's revision. Default: --revision."
    )
    hf_overrides: _JsonSetting = Field(
        default={}, description="A JSON object whose keys replace those of config.json."
    )

    _tokenizer_as_text = field_validator("tokenizer", mode="before")(_as_text)


class TextSettings(BaseModel):
    generation_config: str = Field(
        default="auto",
        min_length=1,
        description="Where sampling defaults come from: auto for the model's "
        "generation_config.json, a folder with another, or vllm for none.",
    )
    override_generation_config: _JsonSetting = Field(
        default={}, description="A JSON object whose keys replace those of the generation config."
    )
    reasoning_parser: str | None = Field(
        default=None,
        description=f"The tags around reasoning: {', '.join(REASONING_PARSERS)}. "
        "Default: the model family's, if its tokenizer has them.",
    )

    _folder_as_text = field_validator("generation_config", mode="before")(_as_text)
    _check_overrides = field_validator("override_generation_config")(check_overrides)

    @field_validator("reasoning_parser")
    @classmethod
    def _has_known_tags(cls, name: str | None) -> str | None:
        if name and name not in REASONING_PARSERS:
            raise ValueError(f"it must be one of {', '.join(REASONING_PARSERS)}")
        return name or None
