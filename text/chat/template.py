"""The model's Jinja chat template, which turns messages into a prompt."""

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

from tandem.core.errors import RequestError, TandemError
from tandem.core.files import read_text
from tandem.core.json_types import check_value_count, count_values, parse_json, write_json
from tandem.media.attachment import Attachment, Modality
from tandem.text.chat.messages import ChatOptions, Message, Parts, attachments
from tandem.text.tokenization.config import TokenizerConfig

_CONTINUE_MARKER = "\U000f0000"  # a private-use character that marks where a continued message ends


class ChatTemplate:
    """Renders as transformers does. It runs in a sandbox, since templates are downloaded code."""

    def __init__(
        self,
        source: str,
        named_tokens: dict[str, str],
        template_placeholders: Mapping[str, Modality],
    ) -> None:
        """`template_placeholders` are the strings that the template may write for an attachment.

        We replace them with a secret marker, so that nothing in a user's text can pass for one.
        """
        self.source = source
        self._is_multimodal = bool(template_placeholders)
        self._secret = secrets.token_hex(16)
        for placeholder, modality in template_placeholders.items():
            source = source.replace(placeholder, self._secret + modality)
            named_tokens = named_tokens | {f"{modality}_token": self._secret + modality}
        environment = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=[loopcontrols, _GenerationTag]
        )
        environment.filters["tojson"] = _to_json
        helpers = {"raise_exception": _raise_exception, "strftime_now": _format_now}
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
        template_placeholders: Mapping[str, Modality],
        name: str = "default",
    ) -> "ChatTemplate | None":
        """Some models have a second template, named tool_use."""
        source = config.chat_template
        if isinstance(source, list):
            source = next((named.template for named in source if named.name == name), None)
        elif name != "default":
            source = None
        stem = "chat_template" if name == "default" else f"additional_chat_templates/{name}"
        if (path := folder / f"{stem}.jinja").exists():
            source = read_text(path)
        return cls(source, config.named_tokens(), template_placeholders) if source else None

    def render(self, messages: Sequence[Message], options: ChatOptions) -> list[str]:
        """The texts before, between and after the attachments."""
        text = self._render_with_markers(messages, options)
        pieces = re.split(f"{self._secret}(image|video)", text)
        modalities = [attachment.modality for attachment in attachments(messages)]
        if pieces[1::2] != modalities:
            raise RequestError(
                "messages",
                f"messages have {len(modalities):,} images and videos, but the model's chat "
                f"template shows {len(pieces) // 2:,} or changes their order; most show them only "
                "in a user's messages",
            )
        return pieces[::2]

    def _render_with_markers(self, messages: Sequence[Message], options: ChatOptions) -> str:
        dicts, values = [], 0
        for message in messages:
            dicts.append(fields := self._message_dict(message))
            if message.tool_calls:  # whose arguments were only a text until now
                check_value_count("messages", values := values + count_values(fields["tool_calls"]))
        tools = [
            {"type": "function"} | t.model_dump(exclude_unset=True) for t in options.active_tools
        ]
        continues = options.continue_final_message
        if continues:
            last = dicts[-1]["content"]
            dicts[-1]["content"] += (
                _CONTINUE_MARKER if isinstance(last, str) else [self._part_dict(_CONTINUE_MARKER)]
            )
        variables: dict[str, Any] = {"documents": None} | options.chat_template_kwargs
        variables["add_generation_prompt"] = options.add_generation_prompt is not False
        variables["add_generation_prompt"] &= not continues
        text = self._render(variables | {"messages": dicts, "tools": tools or None})
        if tools and not self._shows_tools(text, variables | {"messages": dicts, "tools": None}):
            raise RequestError(
                "tools",
                "the model's chat template ignores tools; serve it with a --chat-template that "
                "shows them",
            )
        if continues and _CONTINUE_MARKER not in text:
            field = "continue_final_message"
            raise RequestError(field, f"{field} is set, but the template drops the last message")
        return text.rpartition(_CONTINUE_MARKER)[0] if continues else text

    def _shows_tools(self, text: str, variables_without_tools: dict[str, Any]) -> bool:
        try:
            return self._render(variables_without_tools) != text
        except RequestError:  # the template fails without tools, so it reads them
            return True

    def _render(self, variables: dict[str, Any]) -> str:
        try:
            return self._template.render(variables)
        except Exception as error:  # a template can raise anything on messages it did not expect
            reason = str(error)[:200].encode(errors="replace").decode()
            raise RequestError(
                "messages", f"the model's chat template refused messages: {reason}"
            ) from error

    def _message_dict(self, message: Message) -> dict[str, Any]:
        # Templates test for the presence of keys, so the empty ones must go.
        fields = {key: value for key, value in message if value}
        fields["content"] = self._template_content(message.content)
        if message.role == "developer" and "developer" not in self.source:
            fields["role"] = "system"
        if message.reasoning_content:
            fields["thoughts"] = message.reasoning_content  # ERNIE's name for it
        if message.tool_calls:
            fields["tool_calls"] = [_with_parsed_arguments(call) for call in message.tool_calls]
        return fields

    def _template_content(self, parts: Parts) -> str | list[dict[str, Any]]:
        texts = [part for part in parts if isinstance(part, str)]
        if len(texts) < len(parts) or (self._is_multimodal and self._wants_parts(len(parts))):
            return [self._part_dict(part) for part in parts or ("",)]
        return "\n".join(texts)

    def _part_dict(self, part: str | Attachment) -> dict[str, Any]:
        """Templates call an image's type either image or image_url. None of them needs the URL."""
        if isinstance(part, str):
            return {"type": "text", "text": part}
        url_type = f"{part.modality}_url"
        if url_type in self.source and not re.search(f"['\"]{part.modality}['\"]", self.source):
            return {"type": url_type, url_type: {"url": ""}}
        return {"type": part.modality}

    def _wants_parts(self, count: int) -> bool:
        reads_text, reads_parts = self._content_formats
        return reads_parts and (count > 1 or not reads_text)

    @cached_property
    def _content_formats(self) -> tuple[bool, bool]:
        """Whether the template renders content given as a string, and given as a list of parts."""

        def shows(content: object) -> bool:
            chat = {"messages": [{"role": "user", "content": content}], "tools": None}
            with suppress(RequestError):
                text = self._render(chat | {"add_generation_prompt": True})
                return _CONTINUE_MARKER in text  # a list that is merely printed has it escaped
            return False

        return shows(_CONTINUE_MARKER), shows([self._part_dict(_CONTINUE_MARKER)])


def _with_parsed_arguments(call: dict[str, Any]) -> dict[str, Any]:
    """Clients send a call's arguments as JSON text, and templates expect an object.

    Arguments that do not parse, as in a truncated call, stay text.
    """
    with suppress(KeyError, TypeError, ValueError):
        arguments = parse_json(str.encode(call["function"]["arguments"] or "{}"))
        return call | {"function": call["function"] | {"arguments": arguments}}
    return call


class _GenerationTag(Extension):
    """`{% generation %}` marks the assistant's text for training, and changes nothing here."""

    tags = {"generation"}

    def parse(self, parser: Parser) -> list[Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _to_json(value: object, ensure_ascii: bool = False, **options: Any) -> str:
    return write_json(value, ensure_ascii=ensure_ascii, **options)


def _raise_exception(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _format_now(pattern: str) -> str:
    return datetime.now().strftime(pattern)
