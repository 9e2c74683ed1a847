"""Turns prompts and chats into token ids, with a model's tokenizer and chat template."""

from collections.abc import Sequence
from functools import cached_property, partial
from pathlib import Path

from llguidance import LLTokenizer

from tandem.core.errors import ContextLengthError, RequestError, TandemError, short_repr
from tandem.core.model_files import ModelFiles
from tandem.core.reasoning import HARMONY_MARKS, REASONING_PARSERS, THINK_MARKS, ReasoningMarks
from tandem.core.request import RequestLimits
from tandem.core.sampling_params import MAX_END_TOKENS
from tandem.media.attachment import MediaLayout
from tandem.media.processors.registry import load_processor
from tandem.text.chat.messages import ChatOptions, Message
from tandem.text.chat.placeholders import ChatPrompt, Placeholders, media_too_long_error
from tandem.text.chat.template_set import ChatTemplates
from tandem.text.family_defaults import FamilyDefaults
from tandem.text.reasoning.channels import ChannelFormat
from tandem.text.reasoning.tags import ReasoningFormat
from tandem.text.template_probes import find_turn_end, sample_prompts
from tandem.text.tokenization.config import TokenizerConfig
from tandem.text.tokenization.errors import TooManyTokens
from tandem.text.tokenization.tokenizer import Tokenizer, load_tokenizer
from tandem.text.tool_calls.formats import TOOL_FORMATS
from tandem.text.tool_calls.harmony import Harmony

_MAX_CHARACTERS_PER_TOKEN = 32  # on average over a prompt; prose has about 4
_MAX_TEXT_TOKENS = 2_000_000  # even for /tokenize: making the list of ids holds the GIL
_MAX_MEDIA_CONTEXTS = 8  # times max_model_len; /tokenize accepts more than one context
_DEFAULT_OPTIONS = ChatOptions()


class Renderer:
    """Holds a model's tokenizer, chat templates, multimodal processor and sampling defaults.

    `template` replaces the model's own chat templates. A model with no tokenizer still serves
    prompts of token ids.
    """

    def __init__(
        self,
        model: ModelFiles | Path,
        vocab_size: int,
        max_model_len: int,
        template: str | None = None,
    ) -> None:
        self._vocab_size = vocab_size
        self._max_model_len = max_model_len

        files = ModelFiles.of(model) if isinstance(model, Path) else model
        folder, defaults = files.tokenizer_folder, FamilyDefaults.for_model(files)
        config = TokenizerConfig.read(folder, defaults.tokenizer_defaults)
        self.tokenizer = load_tokenizer(folder, config)
        self.sampling_defaults = files.generation.sampling_defaults
        self.max_output_tokens = files.generation.max_output_tokens

        self.processor = load_processor(files, lambda token: bool(self.token_ids([token])))
        self._placeholders = None
        if self.processor and self.tokenizer:
            self._placeholders = Placeholders(self.tokenizer, self.processor.placeholders.values())

        placeholders = self.processor.template_placeholders if self.processor else {}
        self._templates = ChatTemplates(folder, config, placeholders, template)
        self.tool_format = self._templates.tool_format
        self.reasoning_marks = self._choose_marks(files.reasoning_parser, defaults.reasoning)
        self.reasoning = self._reasoning_format(self.reasoning_marks)
        if isinstance(self.reasoning, ChannelFormat):
            self.tool_format = TOOL_FORMATS["openai"]
        wants_bos = defaults.bos_before_chat and config.add_bos_token
        self._chat_prefix = config.bos_token if wants_bos and config.bos_token else ""

        named = self._named_end_tokens(files, config)
        if self.tokenizer and self.tokenizer.size > vocab_size:
            self._require_rows(self.tokenizer, folder, named)
        self._end_tokens = self._all_end_tokens(named)

    def _choose_marks(self, parser: str | None, own: ReasoningMarks) -> ReasoningMarks:
        """A model that was tuned to reason may have the usual tags in place of its family's."""
        if not parser:
            shown = [HARMONY_MARKS] if isinstance(self.tool_format, Harmony) else []
            return next(filter(self._reasoning_format, (*shown, own, THINK_MARKS)), own)
        if not self._reasoning_format(marks := REASONING_PARSERS[parser]):
            raise TandemError(
                f"--reasoning-parser {parser} needs the tokens {' and '.join(_tags_of(marks))}, "
                "which this model lacks; drop the flag"
            )
        return marks

    def _reasoning_format(self, marks: ReasoningMarks) -> ReasoningFormat | None:
        """None unless the marks are tokens of the model."""
        ids = self.token_ids(tags := _tags_of(marks))
        if self.tokenizer is None or len(ids) < len(tags):
            return None
        return (ChannelFormat if marks.has_channels else ReasoningFormat)(
            marks, self.tokenizer, ids
        )

    @property
    def _tags(self) -> set[str]:
        marks, tool_format = self.reasoning_marks, self.tool_format
        return {marks.opening, marks.closing, *(tool_format.markers if tool_format else ())}

    def _named_end_tokens(self, files: ModelFiles, config: TokenizerConfig) -> set[int]:
        eos = self.tokenizer.token_id(config.eos_token or "") if self.tokenizer else None
        return {token for token in (*files.end_tokens, eos) if token is not None and token >= 0}

    def _require_rows(self, tokenizer: Tokenizer, folder: Path, end_tokens: set[int]) -> None:
        """A token beyond the embedding, often one for padding, does no harm until it is needed.
        One end token with a row is enough: settings often keep another model's eos_token."""
        prompts = sample_prompts(self.render_chat)
        can_end = any(token < self._vocab_size for token in end_tokens)
        needs = {
            "the end token": [] if can_end else [t for t in end_tokens if t < tokenizer.size],
            "every prompt's token": tokenizer.encode("", add_special_tokens=True),
            "the chat template's token": [t for p in prompts for t in tokenizer.encode(p, False)],
        }
        for label, tokens in needs.items():
            if (token := max(tokens, default=0)) >= self._vocab_size:
                raise TandemError(
                    f"the tokenizer in {folder} has {tokenizer.size:,} tokens, but the model's "
                    f"embedding has {self._vocab_size:,} rows (vocab_size), and none for {label} "
                    f"{short_repr(tokenizer.decode([token]))}; name the tokenizer that the model "
                    "was trained with as --tokenizer, or save it with a resized embedding"
                )

    def _all_end_tokens(self, named: set[int]) -> frozenset[int]:
        """A base model that was tuned to chat may still name only the base's end token."""
        marks, tool_format = self.reasoning_marks, self.tool_format
        tokenizer = self.tokenizer
        turn_end = find_turn_end(self.render_chat, tokenizer, self._tags) if tokenizer else None
        after_calls = self.token_ids(tool_format.end_tags if tool_format else ()).values()
        tokens = {*named, turn_end, *after_calls}
        if isinstance(self.reasoning, ChannelFormat):  # it ends a message, and another follows
            tokens.discard(self.reasoning.ids[marks.closing])
        end_tokens = frozenset(t for t in tokens if t is not None and t < self._vocab_size)
        if len(end_tokens) > MAX_END_TOKENS // 2:  # the other half is for stop_token_ids
            raise TandemError(f"the model names more than {MAX_END_TOKENS // 2} end tokens")
        return end_tokens

    def limits(self, pool_tokens: int) -> RequestLimits:
        """What a request must keep to, given a KV cache that holds `pool_tokens` tokens."""
        return RequestLimits(self._vocab_size, self._end_tokens, self._max_model_len, pool_tokens)

    @cached_property
    def vocabulary(self) -> LLTokenizer | None:
        """The tokenizer in llguidance's form, or None if the model cannot use grammars.

        Building it can take seconds, and holds the GIL.
        """
        if self.tokenizer is None or not self._end_tokens:
            return None
        try:
            source = self.tokenizer.llguidance_source(self._vocab_size, self._tags)
            size = self._vocab_size if isinstance(source, str) else None
            return LLTokenizer(source, size, sorted(self._end_tokens))
        except ValueError:  # llguidance does not support this tokenizer
            return None

    def token_bytes(self, token: int) -> bytes:
        """A token's UTF-8 bytes, which may be only a part of a character."""
        if self.vocabulary and not self.vocabulary.is_special_token(token):
            return self.vocabulary.decode_bytes([token])
        return self.require_tokenizer("logprobs").decode([token]).encode()

    def token_ids(self, tokens: Sequence[str]) -> dict[str, int]:
        """The ids of those strings that are single tokens of the model."""
        found = {t: self.tokenizer.token_id(t) for t in tokens} if self.tokenizer else {}
        return {token: i for token, i in found.items() if i is not None and i < self._vocab_size}

    def template_reads(self, variable: str) -> bool:
        return self._templates.reads(variable)

    def encode(
        self, prompt: str | Sequence[int], add_special_tokens: bool = True, field: str = "prompt"
    ) -> Sequence[int]:
        if isinstance(prompt, str):
            return self._encode(field, prompt, add_special_tokens)
        return prompt

    def encode_chat(
        self, messages: Sequence[Message], options: ChatOptions = _DEFAULT_OPTIONS
    ) -> list[int]:
        return self.chat_prompt(messages, options, ()).tokens

    def chat_prompt(
        self, messages: Sequence[Message], options: ChatOptions, layouts: Sequence[MediaLayout]
    ) -> ChatPrompt:
        """`layouts` has one entry for each image or video of the messages, in order."""
        if sum(layout.num_tokens for layout in layouts) > _MAX_MEDIA_CONTEXTS * self._max_model_len:
            raise media_too_long_error(layouts, self._max_model_len)
        texts = self._render_texts(messages, options)
        # The text has the BOS token already, if the model wants one.
        encode = partial(self._encode, "messages", add_special_tokens=False)
        if self._placeholders:
            return self._placeholders.expand(texts, layouts, encode)
        return ChatPrompt(encode("".join(texts)))

    def render_chat(
        self, messages: Sequence[Message], options: ChatOptions = _DEFAULT_OPTIONS
    ) -> str:
        """The prompt as text, not tokenized."""
        return "".join(self._render_texts(messages, options))

    def _render_texts(self, messages: Sequence[Message], options: ChatOptions) -> list[str]:
        first, *others = self._templates.render(messages, options)
        return [self._chat_prefix + first.removeprefix(self._chat_prefix), *others]

    def _encode(self, field: str, text: str, add_special_tokens: bool) -> list[int]:
        # Tokenizing takes about a second a megabyte, so a text that cannot fit is rejected first.
        if len(text) > (limit := self._max_model_len * _MAX_CHARACTERS_PER_TOKEN):
            raise ContextLengthError.over(
                self._max_model_len,
                field,
                f"{field} has {len(text):,} characters, but max_model_len is "
                f"{self._max_model_len:,} tokens, which allows {limit:,}; shorten it",
            )
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise RequestError(field, f"{field} has a lone surrogate at {error.start}") from None
        limit = max(_MAX_TEXT_TOKENS, self._max_model_len)
        tokenizer = self.require_tokenizer(field)
        try:
            tokens = tokenizer.encode(text, add_special_tokens, limit)
        except TooManyTokens as error:
            raise ContextLengthError.over(
                self._max_model_len,
                field,
                f"{field} has {error.count:,} tokens, but max_model_len is "
                f"{self._max_model_len:,}, and no text may have more than {limit:,}; shorten it",
            ) from None
        if tokenizer.size > self._vocab_size and max(tokens, default=0) >= self._vocab_size:
            raise RequestError(
                field,
                f"{field} has {short_repr(tokenizer.decode([max(tokens)]))}, a token of the "
                "tokenizer for which the model's embedding has no row; leave it out",
            )
        return tokens

    def require_tokenizer(self, field: str) -> Tokenizer:
        if self.tokenizer is None:
            raise RequestError(
                field, f"{field} needs a tokenizer, but the model has none; use token ids"
            )
        return self.tokenizer


def _tags_of(marks: ReasoningMarks) -> tuple[str, ...]:
    if marks.has_channels:
        return tuple(dict.fromkeys((*Harmony().markers, *Harmony.end_tags)))
    return marks.opening, marks.closing
