"""Builds a Request from a prompt or a chat: sampling defaults, reasoning, grammar and pictures."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from random import Random, SystemRandom

from tandem.core.errors import RequestError, TandemError, short_repr
from tandem.core.media_settings import MediaSettings
from tandem.core.request import Request, RequestLimits
from tandem.core.sampling_params import MAX_PHRASE_TOKENS, SamplingParams, StructuredOutputs
from tandem.media.connector import MediaConnector, MediaContext
from tandem.text.chat.messages import ChatOptions, Message, attachments
from tandem.text.chat.placeholders import ChatPrompt, Placeholders, media_too_long_error
from tandem.text.reasoning.channel_grammar import channel_grammar
from tandem.text.reasoning.channels import ChannelFormat
from tandem.text.renderer import Renderer
from tandem.text.structured_output.grammar import (
    check_grammar,
    check_size,
    json_rule,
    structured_output_grammar,
)
from tandem.text.structured_output.rewriting import rewriting
from tandem.text.tool_calls.formats import TOOL_FORMATS
from tandem.text.tool_calls.grammar import constrains_calls, tool_call_grammar
from tandem.text.tool_calls.harmony import Harmony
from tandem.text.truncation import Truncation

_EMPTY_MEDIA_CONTEXT = MediaContext()


class InputProcessor:
    """Makes the requests that the engine runs.

    A request with a grammar must also pass `check`, a separate call because it can take seconds.
    """

    def __init__(
        self,
        renderer: Renderer,
        tool_format: str | None = None,
        media: MediaSettings | None = None,
        seeds: Random | None = None,
    ) -> None:
        self._renderer = renderer
        self._seeds = seeds or SystemRandom()  # for requests that have none
        self.media = MediaConnector(renderer.processor, media or MediaSettings())
        self.tool_format = TOOL_FORMATS[tool_format] if tool_format else renderer.tool_format
        self._reasoning = renderer.reasoning
        has_channels = isinstance(self._reasoning, ChannelFormat)
        if tool_format and isinstance(self.tool_format, Harmony) != has_channels:
            raise TandemError(
                f"--tool-call-parser is {tool_format}, but openai is the format of exactly the "
                "models that write in gpt-oss's channels; drop the flag"
            )
        self._marker_ids = renderer.token_ids(self.tool_format.markers if self.tool_format else ())
        self.markers = frozenset(self._marker_ids.values())

    def completions(
        self,
        prompts: Sequence[str | Sequence[int]],
        params: SamplingParams,
        limits: RequestLimits,
        add_special_tokens: bool = True,
    ) -> Iterator[Request]:
        """One request a prompt. Reasoning tags are ordinary tokens unless `params` mention them."""
        uses_tags = params.enable_thinking is not None or params.reasoning_max_tokens is not None
        constraint = params.structured_outputs
        grammar = _with_allowed_tokens(
            structured_output_grammar(constraint) if constraint else None, params, limits
        )
        params = self._resolve_params(params)
        for index, prompt in enumerate(prompts):
            name = f"prompt[{index}]" if len(prompts) > 1 else "prompt"
            try:
                tokens = self._encode(prompt, params, limits, add_special_tokens, name)
                request = self._make_request(tokens, params, limits, name)
            except RequestError as error:  # only the message has the index
                field = "prompt" if error.field == name else error.field
                raise type(error)(field, error.message) from None
            request = replace(request, grammar=grammar)
            yield self._with_reasoning(request, is_mid_turn=True) if uses_tags else request

    def completion(
        self, prompt: str | Sequence[int], params: SamplingParams, limits: RequestLimits
    ) -> Request:
        return next(self.completions([prompt], params, limits))

    def chat(
        self,
        messages: Sequence[Message],
        options: ChatOptions,
        params: SamplingParams,
        limits: RequestLimits,
        media_context: MediaContext = _EMPTY_MEDIA_CONTEXT,
    ) -> Request:
        """Pixels are decoded last, once the prompt is known to fit."""
        # Clients set enable_thinking in either place. Both the template and the device obey.
        options = options.with_template_kwargs(enable_thinking=params.enable_thinking)
        if options.chat_template_kwargs.get("enable_thinking") is False:
            params = params.model_copy(update={"enable_thinking": False})
        truncation = Truncation.of(params, limits)
        if truncation and not attachments(messages):
            prompt = self._truncated_chat(messages, options, truncation)
        else:
            prompt = self.chat_prompt(messages, options, media_context, params.cache_salt)
        if truncation:
            truncation.require_no_cut(prompt.tokens)
        if prompt.layouts and len(prompt.tokens) >= limits.max_length:
            raise media_too_long_error(prompt.layouts, limits.max_length)
        tokens = prompt.tokens + self._prompt_ending(prompt.tokens, options, params)
        if truncation and not prompt.layouts:
            tokens = list(truncation.cut(tokens))
        request = self._make_request(tokens, self._resolve_params(params), limits, "messages")
        grammar = _with_allowed_tokens(self._chat_grammar(options, params, tokens), params, limits)
        request = replace(request, grammar=grammar)
        request = self._with_reasoning(request, options.continue_final_message)
        if not prompt.layouts:
            return request
        media_context.reserve(sum(layout.pixel_bytes for layout in prompt.layouts))
        return replace(request, pictures=tuple(prompt.pictures()))

    def chat_prompt(
        self,
        messages: Sequence[Message],
        options: ChatOptions,
        media_context: MediaContext,
        salt: str | None = None,
    ) -> ChatPrompt:
        mm_kwargs = options.mm_processor_kwargs
        layouts = self.media.layouts(attachments(messages), mm_kwargs, media_context, salt)
        return self._renderer.chat_prompt(messages, options, layouts)

    def check(self, request: Request, field: str, choices: int = 1) -> None:
        """Raises RequestError, naming `field`, if the request's grammar cannot be enforced."""
        if not isinstance(request.grammar, str):
            return
        check_size(request.grammar, field, choices)
        if (vocabulary := self._renderer.vocabulary) is None:
            raise RequestError(
                field, f"{field} needs an end token and a tokenizer that llguidance can read"
            )
        if request.params.ignore_eos:
            raise RequestError("ignore_eos", f"ignore_eos cannot go with {field}, which must end")
        check_grammar(vocabulary, request.grammar, field)

    def _encode(
        self,
        prompt: str | Sequence[int],
        params: SamplingParams,
        limits: RequestLimits,
        add_special_tokens: bool,
        field: str,
    ) -> Sequence[int]:
        encode = partial(self._renderer.encode, add_special_tokens=add_special_tokens, field=field)
        if (truncation := Truncation.of(params, limits)) is None:
            return encode(prompt)
        if not isinstance(prompt, str):
            return truncation.cut(prompt)
        # As in vLLM, a BOS token that the tokenizer adds stays unless the request names a side.
        lead = () if params.truncation_side else encode("")
        return truncation.cut(truncation.encode(prompt, encode, field), lead)

    def _truncated_chat(
        self, messages: Sequence[Message], options: ChatOptions, truncation: Truncation
    ) -> ChatPrompt:
        renderer = self._renderer

        def encode(text: str) -> list[int]:
            return list(renderer.encode(text, add_special_tokens=False, field="messages"))

        def encode_as_text(text: str) -> list[int]:
            if renderer.processor is None:
                return encode(text)
            names = renderer.processor.placeholders.values()
            placeholders = Placeholders(renderer.require_tokenizer("messages"), names)
            return placeholders.expand([text], (), encode).tokens

        text = renderer.render_chat(messages, options)
        return ChatPrompt(list(truncation.cut(truncation.encode(text, encode_as_text, "messages"))))

    def _resolve_params(self, params: SamplingParams) -> SamplingParams:
        """Fills in the model's defaults but max_tokens, and drops fields that no actor needs."""
        if params.stop:
            self._renderer.require_tokenizer("stop")
        explicit = {*params.model_fields_set, "max_tokens"}
        defaults = self._renderer.sampling_defaults
        changes: dict[str, object] = {k: v for k, v in defaults.items() if k not in explicit}
        if params.bad_words:
            changes["bad_token_sequences"] = self._bad_token_sequences(params)
        dropped = {"bad_words": (), "structured_outputs": None, "allowed_token_ids": None}
        return params.model_copy(update=changes | dropped)

    def _make_request(
        self, prompt: Sequence[int], params: SamplingParams, limits: RequestLimits, field: str
    ) -> Request:
        is_unset = params.max_tokens is None or "max_tokens" not in params.model_fields_set
        if is_unset and (default_max_tokens := self._renderer.sampling_defaults.get("max_tokens")):
            limit = min(max(default_max_tokens, params.min_tokens), limits.max_length - len(prompt))
            params = params.model_copy(update={"max_tokens": max(limit, 1)})
        if (most := self._renderer.max_output_tokens) and (params.max_tokens or 0) > most:
            params = params.model_copy(update={"max_tokens": most})
        request = limits.make_request(prompt, params, field)
        if params.seed is None:
            return replace(request, seed=self._seeds.getrandbits(64))
        return request

    def _bad_token_sequences(self, params: SamplingParams) -> tuple[tuple[int, ...], ...]:
        """A word has other tokens after a space than at the start of a line."""
        encode = self._renderer.require_tokenizer("bad_words").encode_continuation
        phrases, size = dict.fromkeys(params.bad_token_sequences), 0
        for word in params.bad_words:
            for text in filter(None, (word.lstrip(" "), f" {word.lstrip(' ')}")):
                phrases[tuple(encode(text))] = None
            if (size := sum(len(phrase) + 1 for phrase in phrases)) > MAX_PHRASE_TOKENS:
                raise RequestError(
                    "bad_words",
                    f"bad_words make {size:,} tokens and sequences or more, with and without a "
                    f"space before them, and the limit is {MAX_PHRASE_TOKENS:,}",
                )
        return tuple(filter(None, phrases))

    def _prompt_ending(
        self, prompt: Sequence[int], options: ChatOptions, params: SamplingParams
    ) -> list[int]:
        if (
            not self._reasoning
            or options.continue_final_message
            or options.add_generation_prompt is False
        ):
            return []
        has_grammar = bool(params.structured_outputs) or constrains_calls(options)
        return self._reasoning.prompt_ending(prompt, _budget(params) is not None, has_grammar)

    def _with_reasoning(self, request: Request, is_mid_turn: bool) -> Request:
        params, marks = request.params, self._renderer.reasoning_marks
        if self._reasoning is None:
            if params.enable_thinking or params.reasoning_max_tokens:
                field = "enable_thinking" if params.enable_thinking else "reasoning_max_tokens"
                raise RequestError(
                    field, f"{field} needs a model with {marks.opening} and {marks.closing} tokens"
                )
            return request
        limit = request.max_length
        if (budget := _budget(params)) is not None:
            field = "enable_thinking" if params.enable_thinking is False else "reasoning_max_tokens"
            self._reasoning.check_budget(request.tokens, field)
            params = _with_banned(params, self._reasoning.banned_after_budget())
            limit = min(budget, limit)
        reasoning = self._reasoning.start(request.tokens, is_mid_turn, limit)
        return replace(request, params=params, reasoning=reasoning)

    def _chat_grammar(
        self, options: ChatOptions, params: SamplingParams, prompt: Sequence[int]
    ) -> str | None:
        if options.active_tools and self.tool_format is None:
            raise RequestError(
                "tools",
                "tools need a known format for calls, and the chat template shows none; "
                "name one with --tool-call-parser",
            )
        if not params.structured_outputs and not constrains_calls(options):
            return None
        # One time limit for all the tools.
        with rewriting("tools" if options.active_tools else "structured_outputs"):
            try:
                return self._write_grammar(options, params.structured_outputs, prompt)
            except RequestError as error:
                raise _name_the_tool(error, options) from None

    def _write_grammar(
        self, options: ChatOptions, constraint: StructuredOutputs | None, prompt: Sequence[int]
    ) -> str:
        if isinstance(channels := self._reasoning, ChannelFormat):
            return channel_grammar(options, channels.ids, constraint, channels.place(prompt))
        if not (options.active_tools and self.tool_format):
            assert constraint is not None
            return structured_output_grammar(constraint)
        vocabulary, ids = self._renderer.vocabulary, self._marker_ids
        special = {
            tag: i for tag, i in ids.items() if vocabulary and vocabulary.is_special_token(i)
        }
        return tool_call_grammar(options, self.tool_format, special, constraint)


def _budget(params: SamplingParams) -> int | None:
    return 0 if params.enable_thinking is False else params.reasoning_max_tokens


def _with_banned(params: SamplingParams, tokens: tuple[int, ...]) -> SamplingParams:
    if not tokens:
        return params
    sequences = (*params.bad_token_sequences, tokens)
    if sum(len(sequence) + 1 for sequence in sequences) > MAX_PHRASE_TOKENS:
        raise RequestError(
            "bad_words",
            f"bad_words must leave {len(tokens) + 1} of their {MAX_PHRASE_TOKENS:,} tokens free "
            "for this model's reasoning budget; send fewer",
        )
    return params.model_copy(update={"bad_token_sequences": sequences})


def _name_the_tool(error: RequestError, options: ChatOptions) -> RequestError:
    """A path in a schema does not say whose schema it is."""
    for function in (tool.function for tool in options.active_tools if tool.function.strict):
        try:
            json_rule({"type": "object"} | (function.parameters or {}))
        except RequestError as own:
            if error.field == "tools" and "at #" in own.message:
                place = f" (in the parameters of {short_repr(function.name)})"
                return RequestError(own.field, own.message + place)
    return error


def _with_allowed_tokens(
    grammar: str | None, params: SamplingParams, limits: RequestLimits
) -> str | bytes | None:
    """The two together could leave no token halfway through an answer."""
    field = "allowed_token_ids"
    if params.allowed_token_ids is None:
        return grammar
    if grammar is not None:
        raise RequestError(
            field,
            f"{field} cannot go with structured output, a strict tool or a required tool call; "
            "leave one of them out",
        )
    return limits.token_mask(field, params.allowed_token_ids)
