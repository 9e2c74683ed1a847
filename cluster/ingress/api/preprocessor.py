"""The CPU work on a request: validation, templating and tokenizing. It runs in threads."""

import hashlib
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Generic, NamedTuple, TypeVar

from tandem.cluster.ingress.api.body_limits import check_text_size
from tandem.cluster.ingress.api.body_parsing import parse_json_object
from tandem.cluster.ingress.api.json_encoding import Json
from tandem.cluster.ingress.api.openai.choices import ChatChoice, Choice, CompletionChoice, Echo
from tandem.cluster.ingress.api.openai.errors import UnknownModelError
from tandem.cluster.ingress.api.openai.logprobs import TokenFormatter
from tandem.cluster.ingress.api.openai.protocol import (
    Body,
    ChatBody,
    CompletionBody,
    DetokenizeBody,
    GenerationBody,
    TokenizeBody,
)
from tandem.cluster.ingress.api.openai.response_builder import ResponseBuilder
from tandem.cluster.ingress.generation import Generation
from tandem.core.block_hashes import prefix_hashes
from tandem.core.config import ServeConfig
from tandem.core.errors import RequestError, short_repr
from tandem.core.request import Client, Request, RequestLimits
from tandem.core.sampling_params import SamplingParams
from tandem.media.attachment import Attachment
from tandem.media.connector import MediaContext
from tandem.text.chat.messages import ChatOptions, attachments
from tandem.text.input_processor import InputProcessor
from tandem.text.output_processor import OutputProcessor
from tandem.text.renderer import Renderer
from tandem.text.stop_strings import StopStrings
from tandem.text.tool_calls.parser import ToolParser

BodyT = TypeVar("BodyT", bound=Body, covariant=True)

MAX_PROMPT_LOGPROBS = 2_000_000
_MAX_DETOKENIZE_CONTEXTS = 8  # the limit of /detokenize, in multiples of max_model_len


@dataclass(frozen=True)
class ParsedBody(Generic[BodyT]):
    """A validated body, with its raw JSON fields and the attachments that are still to fetch."""

    body: BodyT
    fields: Json
    attachments: list[Attachment]


class _Sender(NamedTuple):
    """The fields of a `Request` that all choices of one HTTP request share."""

    name: str
    priority: int
    client: Client


class Preprocessor:
    """Turns request bodies into generations. Its methods block; see AsyncPreprocessor."""

    def __init__(self, config: ServeConfig, renderer: Renderer) -> None:
        self.model_name = config.served_model_name or config.model
        self.input_processor = InputProcessor(renderer, config.tool_call_parser, config)
        self._takes_priority = config.scheduling_policy == "priority"
        self._block_size = config.block_size
        self._max_media_bytes = config.max_media_memory << 20
        self._renderer = renderer

    def parse(self, body_type: type[BodyT], data: bytes) -> ParsedBody[BodyT]:
        body = body_type.parse(fields := parse_json_object(data))
        if body.model and body.model != self.model_name:
            raise UnknownModelError(
                "model",
                f"model {short_repr(body.model)} is not served here; {self.model_name!r} is",
            )
        if not isinstance(body, ChatBody | TokenizeBody):
            return ParsedBody(body, fields, [])
        found = attachments(body.messages or ())
        check_text_size(len(data) - sum(len(str(attachment.source)) for attachment in found))
        self.input_processor.media.check(found, body.mm_processor_kwargs)
        return ParsedBody(body, fields, found)

    def prepare_response(
        self,
        parsed: ParsedBody[GenerationBody],
        media_context: MediaContext,
        request_id: str,
        limits: RequestLimits,
        address: str = "",
    ) -> tuple[ResponseBuilder, str]:
        """Builds the choices, not yet started. Also returns the field to blame for a grammar."""
        body = parsed.body
        params, field = body.sampling_params(parsed.fields)
        request_id = body.request_id or request_id
        if body.priority and not self._takes_priority:
            raise RequestError(
                "priority", f"priority is {body.priority}, which needs --scheduling-policy priority"
            )
        sender = _Sender(request_id, body.priority, (address, _user_digest(body.user, params)))
        if isinstance(body, ChatBody):
            choices = self._chat_choices(body, params, sender, limits, media_context)
        else:
            assert isinstance(body, CompletionBody)
            choices = self._completion_choices(body, params, sender, limits)
        return ResponseBuilder(request_id, self.model_name, body, list(choices)), field

    def tokenize(
        self, parsed: ParsedBody[TokenizeBody], media_context: MediaContext, limits: RequestLimits
    ) -> Json:
        body, renderer = parsed.body, self._renderer
        if (body.prompt is None) == (body.messages is None):
            raise RequestError("prompt", "either prompt or messages is required")
        if body.messages and body.add_special_tokens:
            field = "add_special_tokens"
            raise RequestError(field, f"{field} is for a prompt; a chat template adds its own")
        if body.messages:
            options = self._chat_options(body).with_template_kwargs(
                enable_thinking=body.thinking_enabled
            )
            tokens = self.input_processor.chat_prompt(body.messages, options, media_context).tokens
        else:
            tokens = list(renderer.encode(body.prompt or "", body.add_special_tokens is not False))
        formatter = TokenFormatter(renderer.token_bytes)
        names = list(map(formatter.token_string, tokens)) if body.return_token_strs else None
        sizes = {"count": len(tokens), "max_model_len": limits.max_length}
        return sizes | {"tokens": tokens, "token_strs": names}

    def detokenize(self, parsed: ParsedBody[DetokenizeBody], limits: RequestLimits) -> Json:
        tokens = parsed.body.tokens
        if len(tokens) > (limit := _MAX_DETOKENIZE_CONTEXTS * limits.max_model_len):
            raise RequestError("tokens", f"tokens has {len(tokens):,} ids; the limit is {limit:,}")
        limits.check_ids("tokens", tokens)
        return {"prompt": self._renderer.require_tokenizer("tokens").decode(tokens)}

    def _chat_options(self, body: ChatBody | TokenizeBody) -> ChatOptions:
        if body.reasoning_effort in (None, "none"):
            return body
        if not self._renderer.template_reads("reasoning_effort"):
            raise RequestError(
                "reasoning_effort",
                "reasoning_effort can only be 'none', since the chat template does not read it; "
                "use reasoning_max_tokens",
            )
        return body.with_template_kwargs(reasoning_effort=body.reasoning_effort)

    def _chat_choices(
        self,
        body: ChatBody,
        params: SamplingParams,
        sender: _Sender,
        limits: RequestLimits,
        media_context: MediaContext,
    ) -> Iterator[Choice]:
        request = self.input_processor.chat(
            body.messages, self._chat_options(body), params, limits, media_context
        )
        self._reserve_pixel_copies(request, body.n, media_context)
        tool_format = self.input_processor.tool_format
        names = {tool.function.name for tool in body.active_tools}
        if not (names or (tool_format and tool_format.wrapper and not request.grammar)):
            tool_format = None
        markers = self.input_processor.markers if tool_format else frozenset()
        formatter = self._token_formatter(body)
        generations = self._make_generations(request, sender, body.n, _stops(params), markers)
        for index, generation in enumerate(generations):
            parser = (
                ToolParser(tool_format, names, body.parallel_tool_calls) if tool_format else None
            )
            yield ChatChoice(index, generation, formatter, body, parser)

    def _reserve_pixel_copies(
        self, request: Request, choices: int, media_context: MediaContext
    ) -> None:
        """Each choice sends its own copy of the pixels to an actor."""
        size = sum(len(picture.pixels) for picture in request.pictures)
        if choices > 1 and choices * size > self._max_media_bytes:
            raise RequestError(
                "n",
                f"n is {choices}, and so many copies of the pixels take {choices * size >> 20:,} "
                f"MiB, but --max-media-memory is {self._max_media_bytes >> 20:,}; lower n",
            )
        media_context.reserve((choices - 1) * size)

    def _completion_choices(
        self, body: CompletionBody, params: SamplingParams, sender: _Sender, limits: RequestLimits
    ) -> Iterator[Choice]:
        tokenizer, formatter = self._renderer.tokenizer, self._token_formatter(body)
        requests = self.input_processor.completions(
            body.prompt, params, limits, body.add_special_tokens
        )
        stops, num_logprobs = _stops(params), 0
        for prompt_index, (prompt, request) in enumerate(zip(body.prompt, requests, strict=True)):
            tokens = request.tokens
            if params.prompt_logprobs is not None:
                num_logprobs += body.n * len(tokens) * (1 + params.prompt_logprobs)
            if num_logprobs > MAX_PROMPT_LOGPROBS:
                where = f" up to prompt[{prompt_index}]" if len(body.prompt) > 1 else ""
                raise RequestError(
                    "logprobs",
                    f"logprobs with echo would give {num_logprobs:,} values{where}, and the limit "
                    f"is {MAX_PROMPT_LOGPROBS:,}; lower it or n, or send fewer prompts",
                )
            generations, echo = self._make_generations(request, sender, body.n, stops), None
            if body.echo and isinstance(prompt, str):
                echo = Echo.of(prompt, generations[0], formatter)
            elif body.echo:
                text = tokenizer.decode(tokens) if tokenizer else ""
                echo = Echo.of(text, generations[0], formatter)
            for index, generation in enumerate(generations, prompt_index * body.n):
                yield CompletionChoice(index, generation, formatter, body, echo)

    def _make_generations(
        self,
        request: Request,
        sender: _Sender,
        count: int,
        stops: StopStrings | None,
        markers: frozenset[int] | None = None,
    ) -> list[Generation]:
        """Choice i has the seed plus i. Only the first scores the prompt."""
        salt = request.params.cache_salt
        hashes = prefix_hashes(request.tokens, self._block_size, salt, request.pictures)
        requests = [replace(request, **sender._asdict())]
        for index in range(1, count):
            params = request.params.model_copy(update={"prompt_logprobs": None})
            requests.append(
                replace(requests[0], seed=(request.seed + index) % 2**64, params=params)
            )
        tokenizer = self._renderer.tokenizer
        generations = []
        for choice_request in requests:
            # Prompt logprobs need the whole prompt run, so a cached prefix must not steer routing.
            routing_hashes = hashes if choice_request.params.prompt_logprobs is None else []
            output = OutputProcessor(choice_request, tokenizer, markers, stops)
            generations.append(Generation(choice_request, output, routing_hashes))
        return generations

    def _token_formatter(self, body: GenerationBody) -> TokenFormatter:
        has_text = self._renderer.tokenizer and not body.return_tokens_as_token_ids
        return TokenFormatter(self._renderer.token_bytes if has_text else None)


def _user_digest(user: object, params: SamplingParams) -> str:
    name = (str(user) if isinstance(user, str | int) else "") or params.cache_salt
    return hashlib.blake2s(ascii(name[:1024]).encode(), digest_size=8).hexdigest() if name else ""


def _stops(params: SamplingParams) -> StopStrings | None:
    return StopStrings(params.stop) if params.stop else None
