"""The tokenizer's settings, which are spread over up to three files."""

from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any

from pydantic import BaseModel, BeforeValidator

from tandem.core.files import read_json
from tandem.core.model_config import ModelFile


def _token_text(token: Any) -> Any:
    return token.get("content") if isinstance(token, dict) else token


Token = Annotated[str, BeforeValidator(_token_text)]  # saved as a string or as an object


class AddedToken(BaseModel):
    content: str
    special: bool = False


class NamedTemplate(BaseModel):
    name: str
    template: str


class TokenizerConfig(ModelFile):
    bos_token: Token | None = None
    eos_token: Token | None = None
    unk_token: Token | None = None
    pad_token: Token | None = None
    cls_token: Token | None = None
    sep_token: Token | None = None
    mask_token: Token | None = None
    chat_template: str | list[NamedTemplate] | None = None
    add_bos_token: bool = True
    # The rest matters only without tokenizer.json, which has its own copy.
    additional_special_tokens: list[Token] = []
    added_tokens_decoder: dict[int, AddedToken] = {}
    added_tokens: dict[str, int] = {}
    legacy: bool = False  # whether text after a special token gets a leading space too

    @classmethod
    def read(cls, folder: Path, defaults: Mapping[str, object]) -> "TokenizerConfig":
        settings = {**defaults, "added_tokens": read_json(folder / "added_tokens.json")}
        for name in ("special_tokens_map.json", "tokenizer_config.json", "chat_template.json"):
            settings |= {k: v for k, v in read_json(folder / name).items() if v is not None}
        return cls.parse(settings, f"the tokenizer settings in {folder}")

    def named_tokens(self) -> dict[str, str]:
        """`bos_token`, `eos_token` and so on, which chat templates use as variables."""
        return {k: v for k, v in self if k.endswith("_token") and isinstance(v, str)}
