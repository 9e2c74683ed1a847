"""The model's Jinja chat template, which turns messages into a prompt."""

import re
import secrets
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import cached_property, partial
from pathlib import Path
from typing import Any

from tandem.core.errors import RequestError
from tandem.core.files import read_text
from tandem.core.json_types import write_json
from tandem.media.attachment import Attachment, Modality
from tandem.text.chat.markers import MARKED_TOOL, MarkedChat, shows_marked_tool
from tandem.text.chat.messages import ChatOptions, Message, Parts, Tool
from tandem.text.chat.profile import THINKING_PART, Profile, Show, find_profile, show_call
from tandem.text.chat.rewrites import calls_as_text, rewrite
from tandem.text.chat.sandbox import (
    SandboxedTemplate,
    Verbatim,
    printed_as_json,
    with_optional_keys,
)
from tandem.text.chat.tool_schemas import defaults_as_text, types_as_any_of
from tandem.text.chat.turns import Turn, to_turns
from tandem.text.tokenization.config import TokenizerConfig
from tandem.text.tool_calls.base import ToolFormat
from tandem.text.tool_calls.formats import detect_tool_format

_CONTINUE_MARKER = "\U000f0000"  # a private-use character that marks where a continued message ends
_CALLS_DEPTH = 5  # the list of calls, a call, its function, the arguments, and each of those

Variables = dict[str, Any]


class ChatTemplate:
    """Renders as transformers does, unless that would fail or leave a part of the chat out."""

    def __init__(
        self,
        source: str,
        named_tokens: dict[str, str],
        template_placeholders: Mapping[str, Modality],
    ) -> None:
        """`template_placeholders` are the strings that the template may write for an attachment.

        We replace them with a secret marker, so that nothing in a user's text can pass for one.
        """
        self._source = source
        self._is_multimodal = bool(template_placeholders)
        self._secret = secrets.token_hex(16)
        for placeholder, modality in template_placeholders.items():
            source = source.replace(placeholder, self._secret + modality)
            named_tokens = named_tokens | {f"{modality}_token": self._secret + modality}
        self._template = SandboxedTemplate(source, named_tokens)
        self._profiles: dict[bool, Profile] = {}  # with tools and without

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

    def reads(self, variable: str) -> bool:
        return variable in self._template.variables

    def tool_format(self) -> ToolFormat | None:
        shown = show_call(self._prober(has_tools=True), self._profile(has_tools=True))
        return detect_tool_format(self._source, shown)

    @property
    def shows_calls_without_tools(self) -> bool:
        return calls_as_text not in self._profile(has_tools=False).rewrites

    def render(self, messages: Sequence[Message], options: ChatOptions) -> list[str]:
        """The texts before, between and after the attachments."""
        turns, continues = to_turns(messages), options.continue_final_message
        variables: Variables = {"documents": None} | options.chat_template_kwargs
        variables["add_generation_prompt"] = options.add_generation_prompt is not False
        variables["add_generation_prompt"] &= not continues
        tools = [_function_dict(tool) for tool in options.active_tools]
        profile = self._choose_profile(
            turns, variables | {"tools": self._marked_tools(bool(tools))}
        )
        dicts = self._message_dicts(turns, profile)
        if continues:
            self._mark_end(dicts[-1], turns[-1])
        text = self._render_with_tools(variables | {"messages": dicts}, tools)
        if continues and _CONTINUE_MARKER not in text:
            field = "continue_final_message"
            raise RequestError(field, f"{field} is set, but the template drops the last message")
        return self._split(text.rpartition(_CONTINUE_MARKER)[0] if continues else text, turns)

    def _render_with_tools(self, variables: Variables, tools: list[Any]) -> str:
        def render(given: list[Any]) -> str:
            shown = [{"type": "function", "function": function} for function in given]
            return self._render(variables | {"tools": with_optional_keys(shown) or self._no_tools})

        try:
            return render(tools)
        except RequestError:
            for restate in (defaults_as_text, types_as_any_of):
                restated = [{key: restate(v) for key, v in tool.items()} for tool in tools]
                with suppress(RequestError):
                    if restated != tools:
                        return render(restated)
            raise

    def _render(self, variables: Variables) -> str:
        if variables["tools"] and self._wants_tools_in_system:
            variables = _with_tools_in_system(variables)
        return self._template.render(variables)

    def _choose_profile(self, turns: list[Turn], variables: Variables) -> Profile:
        """The first with which all of this chat shows. What shows can depend on its order."""
        chat, errors, has_tools = MarkedChat(turns), [], bool(variables["tools"])
        for profile in self._profile(has_tools).with_fallbacks():
            try:
                self._show(variables, has_tools, chat, profile)
            except RequestError as error:
                errors.append(error)
            else:
                return profile
        raise errors[0]

    def _show(
        self, variables: Variables, needs_tools: bool, chat: MarkedChat, profile: Profile
    ) -> str:
        """Raises RequestError unless the prompt has all of the chat."""
        messages = self._message_dicts(chat.turns, profile)
        prompt = self._render(variables | {"messages": messages})
        if needs_tools and not shows_marked_tool(prompt):
            raise RequestError(
                "tools",
                "the model's chat template ignores tools, so the model would not know of them; "
                "serve it with --chat-template and a template that lists them (for DeepSeek-V3 and "
                "R1, vLLM's examples folder has such templates), or send no tools",
            )
        self._split(prompt, chat.turns)
        if missing := chat.first_missing(prompt):
            raise RequestError(
                "messages",
                f"the model's chat template leaves out {missing}; remove that, or serve the model "
                "with a --chat-template that shows it",
            )
        return prompt

    def _split(self, text: str, turns: list[Turn]) -> list[str]:
        pieces = re.split(f"{self._secret}(image|video)", text)
        parts = (part for turn in turns for part in turn.content)
        modalities = [part.modality for part in parts if isinstance(part, Attachment)]
        if pieces[1::2] != modalities:
            raise RequestError(
                "messages",
                f"messages have {len(modalities):,} images and videos, but the model's chat "
                f"template shows {len(pieces) // 2:,} or changes their order; most show them only "
                "in a user's messages",
            )
        return pieces[::2]

    def _profile(self, has_tools: bool) -> Profile:
        if has_tools not in self._profiles:
            self._profiles[has_tools] = find_profile(
                self._prober(has_tools), detect_tool_format(self._source)
            )
        return self._profiles[has_tools]

    def _prober(self, has_tools: bool) -> Show:
        variables = {"documents": None, "add_generation_prompt": True}
        return partial(self._show, variables | {"tools": self._marked_tools(has_tools)}, False)

    def _marked_tools(self, has_tools: bool) -> list[Any] | None:
        return [with_optional_keys(MARKED_TOOL)] if has_tools else self._no_tools

    def _message_dicts(self, turns: list[Turn], profile: Profile) -> list[dict[str, Any]]:
        return [self._message_dict(turn, profile) for turn in rewrite(turns, profile.rewrites)]

    def _message_dict(self, turn: Turn, profile: Profile) -> dict[str, Any]:
        content = None if turn.has_null_content else self._template_content(turn.content)
        if profile.has_verbatim_results and turn.role == "tool" and isinstance(content, str):
            content = Verbatim(content)
        calls = printed_as_json([call.as_dict() for call in turn.calls], _CALLS_DEPTH)
        optional = {"name": turn.name, "tool_calls": calls, "tool_call_id": turn.tool_call_id}
        if turn.reasoning and profile.reasoning_keys == (THINKING_PART,):
            thinking = {"type": "thinking", "thinking": turn.reasoning}
            content = [thinking, *map(self._part_dict, turn.content)]
        elif turn.reasoning:
            optional |= dict.fromkeys(profile.reasoning_keys, turn.reasoning)
        # Templates test for the presence of keys, so the empty ones must go.
        return {"role": turn.role, "content": content} | {k: v for k, v in optional.items() if v}

    def _mark_end(self, message: dict[str, Any], turn: Turn) -> None:
        if turn.calls:
            field = "continue_final_message"
            raise RequestError(field, f"{field} is set, but the last message ends in tool_calls")
        is_text = isinstance(message["content"], str)
        message["content"] += _CONTINUE_MARKER if is_text else [self._part_dict(_CONTINUE_MARKER)]

    def _template_content(self, parts: Parts) -> str | list[dict[str, Any]]:
        texts = [part for part in parts if isinstance(part, str)]
        if len(texts) < len(parts) or self._wants_parts(len(parts)):
            return [self._part_dict(part) for part in parts or ("",)]
        return "\n".join(texts)

    def _part_dict(self, part: str | Attachment) -> dict[str, Any]:
        """Templates call an image's type either image or image_url. None of them needs the URL."""
        if isinstance(part, str):
            return {"type": "text", "text": part}
        url_type = f"{part.modality}_url"
        if url_type in self._source and not re.search(f"['\"]{part.modality}['\"]", self._source):
            return {"type": url_type, url_type: {"url": ""}}
        return {"type": part.modality}

    def _wants_parts(self, count: int) -> bool:
        reads_text, reads_parts = self._content_formats
        return reads_parts and ((self._is_multimodal and count > 1) or not reads_text)

    @cached_property
    def _content_formats(self) -> tuple[bool, bool]:
        """Whether the template renders content given as a string, and given as a list of parts."""
        tools, parts = self._no_tools, [self._part_dict(_CONTINUE_MARKER)]
        return self._shows_content(_CONTINUE_MARKER, tools), self._shows_content(parts, tools)

    @cached_property
    def _wants_tools_in_system(self) -> bool:
        """Phi-4-mini's template reads them only there."""
        chat = {"messages": [{"role": "user", "content": "text"}], "tools": [MARKED_TOOL]}
        with suppress(RequestError):
            if not self.reads("tools"):
                return shows_marked_tool(self._template.render(_with_tools_in_system(chat)))
        return False

    @cached_property
    def _no_tools(self) -> list[Any] | None:
        """None, as in transformers, unless the template must have a list to loop over."""
        needs_list = not self._shows_content(_CONTINUE_MARKER, None)
        return [] if needs_list and self._shows_content(_CONTINUE_MARKER, []) else None

    def _shows_content(self, content: object, tools: list[Any] | None) -> bool:
        chat = {"messages": [{"role": "user", "content": content}], "tools": tools}
        with suppress(RequestError):
            text = self._template.render(chat | {"add_generation_prompt": True})
            return _CONTINUE_MARKER in text  # a list that is merely printed has it escaped
        return False


def _with_tools_in_system(variables: Variables) -> Variables:
    """As JSON text, under a key of the first message, which is an empty one if need be."""
    messages, functions = variables["messages"], [tool["function"] for tool in variables["tools"]]
    if messages[0]["role"] != "system":
        messages = [{"role": "system", "content": ""}, *messages]
    first = messages[0] | {"tools": write_json(functions, ensure_ascii=False)}
    return variables | {"messages": [first, *messages[1:]]}


def _function_dict(tool: Tool) -> dict[str, Any]:
    """A key that is null counts as missing, or a template would print it as None."""
    function = tool.function.model_dump(exclude_unset=True)
    return {key: value for key, value in function.items() if value is not None}
