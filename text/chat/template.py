"""The model's template, which turns a chat into a prompt."""

import json
import re
import secrets
from collections.abc import Mapping, Sequence
from contextlib import suppress
from datetime import datetime
from functools import cached_property
from pathlib import Path
from typing import Any, NoReturn

import jinja2
from jinja2.ext import Extension, loopcontrols
from jinja2.nodes import Node
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment
from pydantic_core import from_json

from tandem.core.errors import RequestError, TandemError
from tandem.core.files import read_text
from tandem.media.attachment import Attachment, Kind
from tandem.text.chat.messages import ChatOptions, Message, Parts, attachments
from tandem.text.tokenization.config import TokenizerConfig

_END = "\U000f0000"  # marks the end of a message that is to be continued; of private use


class ChatTemplate:
    """Renders as transformers does, in a sandbox: the template came with a download."""

    def __init__(
        self, source: str, named_tokens: dict[str, str], spellings: Mapping[str, Kind]
    ) -> None:
        """`spellings` are what the template may write for an attachment. It writes a secret mark
        in their place, so that nothing in a user's text can pass for one."""
        self.source = source
        self._sees = bool(spellings)
        self._mark = secrets.token_hex(16)
        for spelling, kind in spellings.items():
            source = source.replace(spelling, self._mark + kind)
            named_tokens = named_tokens | {f"{kind}_token": self._mark + kind}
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

    @classmethod
    def load(
        cls,
        folder: Path,
        config: TokenizerConfig,
        spellings: Mapping[str, Kind],
        name: str = "default",
    ) -> "ChatTemplate | None":
        """Some models have a second template, named tool_use."""
        source = config.chat_template
        if isinstance(source, list):
            source = next((named.template for named in source if named.name == name), None)
        elif name != "default":
            source = None
        own = "chat_template" if name == "default" else f"additional_chat_templates/{name}"
        if (path := folder / f"{own}.jinja").exists():
            source = read_text(path)
        return cls(source, config.named_tokens(), spellings) if source else None

    def render(self, messages: Sequence[Message], options: ChatOptions) -> list[str]:
        """The texts before, between and after the attachments."""
        pieces = re.split(f"{self._mark}(image|video)", self._whole(messages, options))
        kinds = [attachment.kind for attachment in attachments(messages)]
        if pieces[1::2] != kinds:
            raise RequestError(
                "messages",
                f"messages have {len(kinds):,} images and videos, but the model's chat template "
                f"shows {len(pieces) // 2:,} or changes their order; most show them only in "
                "a user's messages",
            )
        return pieces[::2]

    def _whole(self, messages: Sequence[Message], options: ChatOptions) -> str:
        plain = [self._plain(message) for message in messages]
        tools = [{"type": "function"} | t.model_dump(exclude_unset=True) for t in options.offered]
        continues = options.continue_final_message
        if continues:
            last = plain[-1]["content"]
            plain[-1]["content"] += _END if isinstance(last, str) else [self._part(_END)]
        variables: dict[str, Any] = {"documents": None} | options.chat_template_kwargs
        variables["add_generation_prompt"] = options.add_generation_prompt is not False
        variables["add_generation_prompt"] &= not continues
        text = self._render(variables | {"messages": plain, "tools": tools or None})
        if tools and not self._shows_tools(text, variables | {"messages": plain, "tools": None}):
            raise RequestError(
                "tools",
                "the model's chat template ignores tools; serve it with a --chat-template that "
                "shows them",
            )
        if continues and _END not in text:
            field = "continue_final_message"
            raise RequestError(field, f"{field} is set, but the template drops the last message")
        return text.rpartition(_END)[0] if continues else text

    def _shows_tools(self, text: str, without: dict[str, Any]) -> bool:
        try:
            return self._render(without) != text
        except RequestError:  # it cannot do without them
            return True

    def _render(self, variables: dict[str, Any]) -> str:
        try:
            return self._template.render(variables)
        except Exception as error:  # a template can raise anything on messages it did not expect
            reason = str(error)[:200].encode(errors="replace").decode()
            raise RequestError(
                "messages", f"the model's chat template refused messages: {reason}"
            ) from error

    def _plain(self, message: Message) -> dict[str, Any]:
        # Templates test for the presence of keys, so the empty ones must go.
        plain = {key: value for key, value in message if value}
        plain["content"] = self._content(message.content)
        if message.role == "developer" and "developer" not in self.source:
            plain["role"] = "system"
        if message.reasoning_content:
            plain["thoughts"] = message.reasoning_content  # ERNIE's name for it
        if message.tool_calls:
            plain["tool_calls"] = [_with_parsed_arguments(call) for call in message.tool_calls]
        return plain

    def _content(self, parts: Parts) -> str | list[dict[str, Any]]:
        texts = [part for part in parts if isinstance(part, str)]
        if len(texts) < len(parts) or (self._sees and self._wants_parts(len(parts))):
            return [self._part(part) for part in parts or ("",)]
        return "\n".join(texts)

    def _part(self, part: str | Attachment) -> dict[str, Any]:
        """Templates know an image as image or as image_url. None needs the URL."""
        if isinstance(part, str):
            return {"type": "text", "text": part}
        long = f"{part.kind}_url"
        is_long = long in self.source and not re.search(f"['\"]{part.kind}['\"]", self.source)
        return {"type": long, long: {"url": ""}} if is_long else {"type": part.kind}

    def _wants_parts(self, count: int) -> bool:
        reads_text, reads_parts = self._forms
        return reads_parts and (count > 1 or not reads_text)

    @cached_property
    def _forms(self) -> tuple[bool, bool]:
        """Whether the template shows content that is a text, and content that is a list."""

        def shows(content: object) -> bool:
            chat = {"messages": [{"role": "user", "content": content}], "tools": None}
            with suppress(RequestError):
                text = self._render(chat | {"add_generation_prompt": True})
                return _END in text  # a list that is merely printed has it escaped
            return False

        return shows(_END), shows([self._part(_END)])


def _with_parsed_arguments(call: dict[str, Any]) -> dict[str, Any]:
    """Clients send them as JSON text, and templates expect an object. A call that was cut off
    keeps its text."""
    with suppress(KeyError, TypeError, ValueError):
        arguments = from_json(call["function"]["arguments"] or "{}", allow_inf_nan=False)
        return call | {"function": call["function"] | {"arguments": arguments}}
    return call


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
