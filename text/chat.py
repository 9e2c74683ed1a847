"""Chat messages, and the model's template that turns them into a prompt."""

import json
from collections.abc import Sequence
from datetime import datetime
from pathlib import Path
from typing import Any, Literal, NoReturn

import jinja2
from jinja2.ext import Extension, loopcontrols
from jinja2.nodes import Node
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment
from pydantic import BaseModel, Field, field_validator

from tandem.core.errors import RequestError, TandemError
from tandem.core.files import read_text
from tandem.text.config import TokenizerConfig


class Message(BaseModel):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str = ""
    name: str | None = None
    tool_calls: list[dict[str, Any]] | None = Field(default=None, fail_fast=True)
    tool_call_id: str | None = None

    @field_validator("content", mode="before")
    @classmethod
    def _as_text(cls, content: Any) -> Any:
        if not isinstance(content, list):
            return "" if content is None else content
        if not all(isinstance(p, dict) and isinstance(p.get("text"), str) for p in content):
            raise ValueError("only text parts are supported")
        return "\n".join(part["text"] for part in content)


class ChatTemplate:
    """Renders as transformers does, in a sandbox: the template came with a download."""

    def __init__(self, source: str, named_tokens: dict[str, str]) -> None:
        environment = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=[loopcontrols, _GenerationTag]
        )
        environment.filters["tojson"] = _to_json
        helpers = {"raise_exception": _refuse, "strftime_now": _format_now}
        try:
            self._template = environment.from_string(source, helpers | named_tokens)
        except jinja2.TemplateSyntaxError as error:
            raise TandemError(
                f"the model's chat template is damaged at line {error.lineno}: {error.message}"
            ) from error
        self._knows_developer = "developer" in source

    @classmethod
    def load(cls, folder: Path, config: TokenizerConfig) -> "ChatTemplate | None":
        source = config.chat_template
        if (folder / "chat_template.jinja").exists():
            source = read_text(folder / "chat_template.jinja")
        elif isinstance(source, list):
            source = next((named.template for named in source if named.name == "default"), None)
        return cls(source, config.named_tokens()) if source else None

    def render(self, messages: Sequence[Message]) -> str:
        try:
            return self._template.render(
                messages=[self._plain(message) for message in messages],
                add_generation_prompt=True,
                tools=None,
                documents=None,
            )
        except Exception as error:  # a template can raise anything on messages it did not expect
            raise RequestError(
                "messages", f"the model's chat template refused messages: {error}"
            ) from error

    def _plain(self, message: Message) -> dict[str, Any]:
        # Templates test for the presence of keys, so the empty ones must go.
        plain = {key: value for key, value in message if value or key == "content"}
        if message.role == "developer" and not self._knows_developer:
            plain["role"] = "system"
        return plain


class _GenerationTag(Extension):
    """`{% generation %}` marks the assistant's text for training, and changes nothing here."""

    tags = {"generation"}

    def parse(self, parser: Parser) -> list[Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _to_json(value: object, ensure_ascii: bool = False, **options: Any) -> str:
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


def _refuse(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _format_now(pattern: str) -> str:
    return datetime.now().strftime(pattern)
