"""A model's text side in one place: from what a caller sends to token ids."""

from collections.abc import Sequence
from functools import cached_property, partial
from pathlib import Path

from llguidance import LLTokenizer

from tandem.core.errors import RequestError, TandemError
from tandem.core.model_config import configured_end_tokens, configured_sampling
from tandem.core.request import RequestLimits
from tandem.core.sampling_params import MAX_END_TOKENS
from tandem.media.attachment import Layout
from tandem.media.processors.registry import load_processor
from tandem.text.chat.messages import ChatOptions, Message
from tandem.text.chat.placeholders import ChatPrompt, Placeholders, too_long
from tandem.text.chat.template import ChatTemplate
from tandem.text.family_defaults import Conventions
from tandem.text.tokenization.config import TokenizerConfig
from tandem.text.tokenization.tokenizer import Tokenizer, load_tokenizer
from tandem.text.tool_calls.formats import detect_tool_format

_MOST_CHARACTERS_PER_TOKEN = 32  # on average over a prompt; prose has about 4
_MOST_CONTEXTS = 8  # times max_model_len, in tokens of pictures; /tokenize may go past one
_PLAIN = ChatOptions()


class Renderer:
    """A model with no tokenizer still serves token ids."""

    def __init__(
        self, folder: Path, vocab_size: int, max_model_len: int, template: str | None = None
    ) -> None:
        conventions = Conventions.of(folder)
        config = TokenizerConfig.read(folder, conventions.tokenizer_defaults)
        self.reasoning_tags = conventions.reasoning_tags
        self.tokenizer = load_tokenizer(folder, config)
        self.sampling_defaults = configured_sampling(folder)
        self._vocab_size = vocab_size
        self.processor = load_processor(folder, lambda token: bool(self.token_ids([token])))
        self._placeholders = None
        if self.processor and self.tokenizer:
            self._placeholders = Placeholders(self.tokenizer, self.processor.placeholders.values())
        spellings = self.processor.spellings if self.processor else {}
        own = ChatTemplate(template, config.named_tokens(), spellings) if template else None
        load = partial(ChatTemplate.load, folder, config, spellings)
        self._template = own or load()
        wants_bos = conventions.bos_before_chat and config.add_bos_token
        self._chat_start = config.bos_token if wants_bos and config.bos_token else ""
        self._for_tools = own or load("tool_use") or self._template
        self.tool_format = detect_tool_format(self._for_tools.source if self._for_tools else "")
        self._max_model_len = max_model_len
        ends: set[int | None] = {*configured_end_tokens(folder)}
        if self.tokenizer and config.eos_token:
            ends.add(self.tokenizer.token_id(config.eos_token))
        self._end_tokens = frozenset(t for t in ends if t is not None and 0 <= t < vocab_size)
        if len(self._end_tokens) > MAX_END_TOKENS // 2:  # the other half is for stop_token_ids
            raise TandemError(f"the model names more than {MAX_END_TOKENS // 2} end tokens")

    def limits(self, pool_tokens: int) -> RequestLimits:
        return RequestLimits(self._vocab_size, self._end_tokens, self._max_model_len, pool_tokens)

    @cached_property
    def vocabulary(self) -> LLTokenizer | None:
        """The tokens as llguidance needs them. It takes up to seconds, and holds the GIL."""
        if self.tokenizer is None or not self._end_tokens:
            return None
        try:
            source, ends = self.tokenizer.for_grammars(self._vocab_size), sorted(self._end_tokens)
            return LLTokenizer(source, self._vocab_size if isinstance(source, str) else None, ends)
        except ValueError:  # a kind of tokenizer that it does not know
            return None

    def token_bytes(self, token: int) -> bytes:
        """They may be a part of a character."""
        if self.vocabulary and not self.vocabulary.is_special_token(token):
            return self.vocabulary.decode_bytes([token])
        return self.tokenizer_for("logprobs").decode([token]).encode()

    def token_ids(self, tokens: Sequence[str]) -> dict[str, int]:
        """Of those that are one token of the model's."""
        found = {t: self.tokenizer.token_id(t) for t in tokens} if self.tokenizer else {}
        return {token: i for token, i in found.items() if i is not None and i < self._vocab_size}

    def template_reads(self, variable: str) -> bool:
        return self._template is not None and variable in self._template.source

    def encode(self, prompt: str | Sequence[int], add_special_tokens: bool = True) -> Sequence[int]:
        if isinstance(prompt, str):
            return self._encode("prompt", prompt, add_special_tokens)
        return prompt

    def encode_chat(self, messages: Sequence[Message], options: ChatOptions = _PLAIN) -> list[int]:
        return self.chat_prompt(messages, options, ()).tokens

    def chat_prompt(
        self, messages: Sequence[Message], options: ChatOptions, layouts: Sequence[Layout]
    ) -> ChatPrompt:
        """`layouts` are those of the messages' attachments."""
        if sum(layout.tokens for layout in layouts) > _MOST_CONTEXTS * self._max_model_len:
            raise too_long(layouts, self._max_model_len)
        texts = self._texts(messages, options)
        # The text has the BOS token already, if the model wants one.
        encode = partial(self._encode, "messages", add_special_tokens=False)
        if self._placeholders:
            return self._placeholders.fill(texts, layouts, encode)
        return ChatPrompt(encode("".join(texts)))

    def render_chat(self, messages: Sequence[Message], options: ChatOptions = _PLAIN) -> str:
        """Only its text."""
        return "".join(self._texts(messages, options))

    def _texts(self, messages: Sequence[Message], options: ChatOptions) -> list[str]:
        template = self._for_tools if options.offered else self._template
        if template is None:
            raise RequestError(
                "messages", "messages need a chat template and the model has none; send a prompt"
            )
        first, *others = template.render(messages, options)
        return [self._chat_start + first.removeprefix(self._chat_start), *others]

    def _encode(self, field: str, text: str, add_special_tokens: bool) -> list[int]:
        # Tokenizing takes about a second a megabyte, so hopeless texts are refused before it.
        if len(text) > (most := self._max_model_len * _MOST_CHARACTERS_PER_TOKEN):
            raise RequestError(
                field,
                f"{field} has {len(text):,} characters, but max_model_len is "
                f"{self._max_model_len:,} tokens, which allows {most:,}; shorten it",
            )
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise RequestError(field, f"{field} has a lone surrogate at {error.start}") from None
        return self.tokenizer_for(field).encode(text, add_special_tokens)

    def tokenizer_for(self, field: str) -> Tokenizer:
        if self.tokenizer is None:
            raise RequestError(
                field, f"{field} needs a tokenizer, but the model has none; use token ids"
            )
        return self.tokenizer
