"""The work on a request's text, which runs in threads: checking, templating and tokenizing."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Generic, TypeVar

from tandem.cluster.ingress.api.body_limits import check_text_size, json_object
from tandem.cluster.ingress.api.openai.choices import ChatChoice, Choice, CompletionChoice
from tandem.cluster.ingress.api.openai.logprobs import Json, Speller
from tandem.cluster.ingress.api.openai.protocol import (
    Body,
    ChatBody,
    CompletionBody,
    DetokenizeBody,
    GenerationBody,
    TokenizeBody,
)
from tandem.cluster.ingress.api.openai.response_builder import Reply
from tandem.cluster.ingress.generation import Generation
from tandem.core.block_hashes import prefix_hashes
from tandem.core.config import ServeConfig
from tandem.core.errors import RequestError, short_repr
from tandem.core.request import Request, RequestLimits
from tandem.core.sampling_params import SamplingParams
from tandem.media.attachment import Attachment
from tandem.media.connector import MediaContext
from tandem.text.chat.messages import ChatOptions, attachments
from tandem.text.input_processor import InputProcessor
from tandem.text.output_processor import OutputProcessor
from tandem.text.renderer import Renderer
from tandem.text.tool_calls.parser import ToolParser

Kind = TypeVar("Kind", bound=Body, covariant=True)

MAX_PROMPT_LOGPROBS = 2_000_000
_MOST_CONTEXTS = 8  # times max_model_len, in tokens to detokenize


class UnknownModel(RequestError):
    pass


@dataclass(frozen=True)
class Order(Generic[Kind]):
    """A valid body, whose attachments are still to be fetched."""

    body: Kind
    fields: Json
    attachments: list[Attachment]


class Desk:
    def __init__(self, config: ServeConfig, renderer: Renderer) -> None:
        self.model_name = config.served_model_name or config.model
        self.input_processor = InputProcessor(renderer, config.tool_call_parser, config)
        self._block_size = config.block_size
        self._media_bytes = config.max_media_memory << 20
        self._renderer = renderer

    def order(self, kind: type[Kind], data: bytes) -> Order[Kind]:
        body = kind.parse(fields := json_object(data))
        if body.model and body.model != self.model_name:
            raise UnknownModel(
                "model",
                f"model {short_repr(body.model)} is not served here; {self.model_name!r} is",
            )
        if not isinstance(body, ChatBody | TokenizeBody):
            return Order(body, fields, [])
        found = attachments(body.messages or ())
        check_text_size(len(data) - sum(len(str(attachment.source)) for attachment in found))
        self.input_processor.media.check(found, body.mm_processor_kwargs)
        return Order(body, fields, found)

    def reply(
        self,
        order: Order[GenerationBody],
        media_context: MediaContext,
        name: str,
        limits: RequestLimits,
    ) -> tuple[Reply, str]:
        """Also returns the field that is to blame for a bad grammar."""
        body = order.body
        params, field = body.sampling(order.fields)
        name = body.request_id or name
        if isinstance(body, ChatBody):
            choices = self._chat(body, params, name, limits, media_context)
        else:
            assert isinstance(body, CompletionBody)
            choices = self._completions(body, params, name, limits)
        return Reply(name, self.model_name, body, list(choices)), field

    def tokenize(
        self, order: Order[TokenizeBody], media_context: MediaContext, limits: RequestLimits
    ) -> Json:
        body, renderer = order.body, self._renderer
        if (body.prompt is None) == (body.messages is None):
            raise RequestError("prompt", "either prompt or messages is required")
        if body.messages and body.add_special_tokens:
            field = "add_special_tokens"
            raise RequestError(field, f"{field} is for a prompt; a chat template adds its own")
        if body.messages:
            options = self._with_effort(body).with_variables(enable_thinking=body.thinks)
            tokens = self.input_processor.chat_prompt(body.messages, options, media_context).tokens
        else:
            tokens = list(renderer.encode(body.prompt or "", body.add_special_tokens is not False))
        speller = Speller(renderer.token_bytes)
        names = list(map(speller.name, tokens)) if body.return_token_strs else None
        sizes = {"count": len(tokens), "max_model_len": limits.max_length}
        return sizes | {"tokens": tokens, "token_strs": names}

    def detokenize(self, order: Order[DetokenizeBody], limits: RequestLimits) -> Json:
        tokens = order.body.tokens
        if len(tokens) > (most := _MOST_CONTEXTS * limits.max_model_len):
            raise RequestError("tokens", f"tokens has {len(tokens):,} ids; the limit is {most:,}")
        limits.check_ids("tokens", tokens)
        return {"prompt": self._renderer.tokenizer_for("tokens").decode(tokens)}

    def _with_effort(self, body: ChatBody | TokenizeBody) -> ChatOptions:
        if body.reasoning_effort in (None, "none"):
            return body
        if not self._renderer.template_reads("reasoning_effort"):
            raise RequestError(
                "reasoning_effort",
                "reasoning_effort can only be 'none', since the chat template does not read it; "
                "use reasoning_max_tokens",
            )
        return body.with_variables(reasoning_effort=body.reasoning_effort)

    def _chat(
        self,
        body: ChatBody,
        params: SamplingParams,
        name: str,
        limits: RequestLimits,
        media_context: MediaContext,
    ) -> Iterator[Choice]:
        request = self.input_processor.chat(
            body.messages, self._with_effort(body), params, limits, media_context
        )
        self._reserve_copies(request, body.n, media_context)
        form, names = (
            self.input_processor.tool_format,
            {tool.function.name for tool in body.offered},
        )
        if not (names or (form and form.wrapper and not request.grammar)):
            form = None
        shown, speller = self.input_processor.markers if form else frozenset(), self._speller(body)
        for index, generation in enumerate(self._generations(request, name, body.n, shown)):
            parser = ToolParser(form, names, body.parallel_tool_calls) if form else None
            yield ChatChoice(index, generation, speller, body, parser)

    def _reserve_copies(self, request: Request, choices: int, media_context: MediaContext) -> None:
        """Each choice takes its own copy of the pixels to an actor."""
        size = sum(len(picture.pixels) for picture in request.pictures)
        if choices > 1 and choices * size > self._media_bytes:
            raise RequestError(
                "n",
                f"n is {choices}, and so many copies of the pixels take {choices * size >> 20:,} "
                f"MiB, but --max-media-memory is {self._media_bytes >> 20:,}; lower n",
            )
        media_context.reserve((choices - 1) * size)

    def _completions(
        self, body: CompletionBody, params: SamplingParams, name: str, limits: RequestLimits
    ) -> Iterator[Choice]:
        tokenizer, speller = self._renderer.tokenizer, self._speller(body)
        prompts = (self._renderer.encode(prompt, body.add_special_tokens) for prompt in body.prompt)
        requests, scores = self.input_processor.completions(prompts, params, limits), 0
        for place, (prompt, request) in enumerate(zip(body.prompt, requests, strict=True)):
            tokens = request.tokens
            if params.prompt_logprobs is not None:
                scores += body.n * len(tokens) * (1 + params.prompt_logprobs)
            if scores > MAX_PROMPT_LOGPROBS:
                raise RequestError(
                    "logprobs",
                    f"logprobs with echo would give more than {MAX_PROMPT_LOGPROBS:,} values; "
                    "lower it or n, or send fewer prompts",
                )
            generations, echo = self._generations(request, name, body.n), None
            if body.echo and isinstance(prompt, str):
                echo = (prompt, generations[0])
            elif body.echo:
                echo = (tokenizer.decode(tokens) if tokenizer else "", generations[0])
            for index, generation in enumerate(generations, place * body.n):
                yield CompletionChoice(index, generation, speller, body, echo)

    def _generations(
        self, request: Request, name: str, count: int, markers: frozenset[int] | None = None
    ) -> list[Generation]:
        """Choice i has the seed plus i. Only the first scores the prompt."""
        salt = request.params.cache_salt
        marks = prefix_hashes(request.tokens, self._block_size, salt, request.pictures)
        requests = [replace(request, name=name)]
        for index in range(1, count):
            params = request.params.model_copy(update={"prompt_logprobs": None})
            requests.append(
                replace(requests[0], seed=(request.seed + index) % 2**64, params=params)
            )
        tokenizer = self._renderer.tokenizer
        return [
            Generation(own, OutputProcessor(own, tokenizer, markers), marks * (not _scores(own)))
            for own in requests
        ]

    def _speller(self, body: GenerationBody) -> Speller:
        has_text = self._renderer.tokenizer and not body.return_tokens_as_token_ids
        return Speller(self._renderer.token_bytes if has_text else None)


def _scores(request: Request) -> bool:
    """Such a request runs its whole prompt, so a cached prefix is no reason to choose an actor."""
    return request.params.prompt_logprobs is not None
