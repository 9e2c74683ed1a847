"""The CPU work on a request: validation, templating and tokenizing. It runs in threads."""

import hashlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Generic, TypeVar

from tandem.cluster.common.errors import UnknownModelError
from tandem.cluster.ingress.api.body_limits import check_text_size
from tandem.cluster.ingress.api.body_parsing import parse_json_object
from tandem.cluster.ingress.api.generate.body import Body, PromptBody
from tandem.cluster.ingress.api.generate.builder import PreparedRequest
from tandem.cluster.ingress.api.generate.choice import Choice
from tandem.cluster.ingress.api.generate.logprobs import TokenFormatter
from tandem.cluster.ingress.api.generate.reasoning import chat_reasoning, with_reasoning
from tandem.cluster.ingress.api.generate.request import (
    Chat,
    GenerateRequest,
    Prompts,
    in_clients_names,
)
from tandem.cluster.ingress.api.json_encoding import Json
from tandem.cluster.ingress.generation import Generation
from tandem.cluster.ingress.served_models import ServedModel, ServedModels
from tandem.core.block_hashes import prefix_hashes
from tandem.core.config import ServeConfig
from tandem.core.errors import RequestError, short_repr
from tandem.core.request import Request, RequestLimits
from tandem.core.sampling_params import SamplingParams
from tandem.media.attachment import Attachment
from tandem.media.connector import MediaContext
from tandem.text.chat.messages import attachments
from tandem.text.input_processor import InputProcessor
from tandem.text.output_processor import OutputProcessor
from tandem.text.renderer import Renderer
from tandem.text.stop_strings import StopStrings

BodyT = TypeVar("BodyT", bound=Body, covariant=True)

MAX_PROMPT_LOGPROBS = 2_000_000
_MAX_DETOKENIZE_CONTEXTS = 8  # the limit of /detokenize, in multiples of max_model_len


@dataclass(frozen=True)
class ParsedBody(Generic[BodyT]):
    body: BodyT
    fields: Json  # its JSON
    size: int  # in bytes


class Preprocessor:
    """Turns request bodies into choices. Its methods block; see AsyncPreprocessor."""

    def __init__(self, config: ServeConfig, renderer: Renderer, models: ServedModels) -> None:
        self.models = models
        self.input_processor = InputProcessor(
            renderer, config.tool_call_parser, config, config.request_seeds()
        )
        self.formatter = TokenFormatter(renderer.token_bytes if renderer.tokenizer else None)
        self.takes_media = renderer.processor is not None
        self._takes_priority = config.scheduling_policy == "priority"
        self._block_size = config.block_size
        self._max_media_bytes = config.max_media_memory << 20
        self._renderer = renderer

    def parse(self, body_type: type[BodyT], data: bytes) -> ParsedBody[BodyT]:
        body = body_type.parse(fields := parse_json_object(data))
        self.find_model(body.model)
        return ParsedBody(body, fields, len(data))

    def find_model(self, name: str | None) -> ServedModel:
        if model := self.models.find(name):
            return model
        ours = " or ".join(map(repr, self.models.own_names))
        others = ", and the adapters in /v1/models" * (self.models.names != self.models.own_names)
        message = f"model {short_repr(name)} is not served here; {ours} is{others}"
        raise UnknownModelError("model", message)

    def to_request(
        self, parsed: ParsedBody[PromptBody], history: Sequence[bytes] = ()
    ) -> tuple[GenerateRequest, list[Attachment]]:
        """Also returns the attachments, which are still to fetch."""
        request = parsed.body.to_request(parsed.fields, history)
        chat = request.input if isinstance(request.input, Chat) else None
        found = attachments(chat.messages) if chat else []
        media_size = sum(len(str(attachment.source)) for attachment in found)
        check_text_size(parsed.size + sum(map(len, history)) - media_size)
        if chat:
            with in_clients_names(request.names):
                self.input_processor.media.check(found, chat.options.mm_processor_kwargs)
        return request, found

    def prepare(
        self,
        request: GenerateRequest,
        media_context: MediaContext,
        request_id: str,
        limits: RequestLimits,
        address: str = "",
        model_name: str | None = None,
    ) -> PreparedRequest:
        model = self.find_model(model_name)
        request = replace(request, id=request.id or request_id, adapter=model.adapter)
        limits = replace(limits, lowers_max_tokens=request.lowers_max_tokens)
        with in_clients_names(request.names):
            if isinstance(request.input, Chat):
                choices = self._chat_choices(request, request.input, limits, address, media_context)
            else:
                choices = self._completion_choices(request, request.input, limits, address)
            return PreparedRequest(
                request.id or request_id,
                model.name,
                limits.max_length,
                request.n,
                list(choices),
                self._renderer.tokenizer,
                self.formatter,
                request.names.get("structured_outputs", "tools"),
            )

    def check_grammar(self, prepared: PreparedRequest) -> None:
        """Raises RequestError if the grammar, which all choices share, cannot be enforced."""
        request, count = prepared.choices[0].generation.request, len(prepared.choices)
        self.input_processor.check(request, prepared.grammar_field, count)

    def tokenize(self, request: GenerateRequest, media_context: MediaContext) -> list[int]:
        """The prompt, which may be longer than the context."""
        given = request.input
        if isinstance(given, Prompts):
            return list(self._renderer.encode(given.prompts[0], given.add_special_tokens))
        with in_clients_names(request.names):
            options, _ = chat_reasoning(given.options, request, self._renderer)
            return self.input_processor.chat_prompt(given.messages, options, media_context).tokens

    def detokenize(self, tokens: list[int], limits: RequestLimits) -> str:
        if len(tokens) > (limit := _MAX_DETOKENIZE_CONTEXTS * limits.max_model_len):
            raise RequestError("tokens", f"tokens has {len(tokens):,} ids; the limit is {limit:,}")
        limits.check_ids("tokens", tokens)
        return self._renderer.require_tokenizer("tokens").decode(tokens)

    def _chat_choices(
        self,
        asked: GenerateRequest,
        chat: Chat,
        limits: RequestLimits,
        address: str,
        media_context: MediaContext,
    ) -> Iterator[Choice]:
        options, params = chat_reasoning(chat.options, asked, self._renderer)
        request = self.input_processor.chat(chat.messages, options, params, limits, media_context)
        _check_prompt_logprobs(params, len(request.tokens))
        self._reserve_pixel_copies(request, asked.n, media_context)
        tool_format, tools = self.input_processor.tool_format, options.active_tools
        if not (tools or (tool_format and tool_format.wrapper and not request.grammar)):
            tool_format = None
        markers = self.input_processor.markers if tool_format else frozenset()
        generations = self._make_generations(request, asked, address, _stops(params), markers)
        for index, generation in enumerate(generations):
            parser = tool_format.parser(tools, options.parallel_tool_calls) if tool_format else None
            yield Choice(index, generation, parser)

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
        self, asked: GenerateRequest, given: Prompts, limits: RequestLimits, address: str
    ) -> Iterator[Choice]:
        params = with_reasoning(asked.params, asked.reasoning, self._renderer)
        stops, scored_tokens = _stops(params), 0
        requests = self.input_processor.completions(
            given.prompts, params, limits, given.add_special_tokens
        )
        for prompt_index, request in enumerate(requests):
            scored_tokens += asked.n * len(request.tokens)
            where = f" up to prompt[{prompt_index}]" if len(given.prompts) > 1 else ""
            _check_prompt_logprobs(params, scored_tokens, where)
            generations = self._make_generations(request, asked, address, stops)
            for index, generation in enumerate(generations, prompt_index * asked.n):
                yield Choice(index, generation, None)

    def _make_generations(
        self,
        request: Request,
        asked: GenerateRequest,
        address: str,
        stops: StopStrings | None,
        markers: frozenset[int] | None = None,
    ) -> list[Generation]:
        salt = request.params.cache_salt
        hashes = prefix_hashes(
            request.tokens, self._block_size, salt, request.pictures, asked.adapter
        )
        priority = asked.priority if self._takes_priority else 0
        client = (address, _user_digest(asked.user, request.params))
        request = replace(
            request, name=asked.id or "", priority=priority, client=client, adapter=asked.adapter
        )
        tokenizer, reasoning = self._renderer.tokenizer, self._renderer.reasoning
        generations = []
        for choice_request in request.choices(asked.n):
            # Prompt logprobs need the whole prompt run, so a cached prefix must not steer routing.
            routing_hashes = hashes if choice_request.params.prompt_logprobs is None else []
            output = OutputProcessor(choice_request, tokenizer, markers, stops, reasoning)
            generations.append(Generation(choice_request, output, routing_hashes))
        return generations


def _check_prompt_logprobs(params: SamplingParams, tokens: int, where: str = "") -> None:
    count = 0 if params.prompt_logprobs is None else tokens * (1 + params.prompt_logprobs)
    if count > MAX_PROMPT_LOGPROBS:
        raise RequestError(
            "prompt_logprobs",
            f"prompt_logprobs gives {count:,} values{where}, and the limit is "
            f"{MAX_PROMPT_LOGPROBS:,}; lower it or n, or send less",
        )


def _user_digest(user: object, params: SamplingParams) -> str:
    name = (str(user) if isinstance(user, str | int) else "") or params.cache_salt
    return hashlib.blake2s(ascii(name[:1024]).encode(), digest_size=8).hexdigest() if name else ""


def _stops(params: SamplingParams) -> StopStrings | None:
    return StopStrings(params.stop) if params.stop else None
