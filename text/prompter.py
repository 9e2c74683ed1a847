"""A model's text side in one place: from what a caller sends to token ids."""

from collections.abc import Sequence
from pathlib import Path

from tandem.core.errors import RequestError, TandemError
from tandem.core.model_config import configured_end_tokens
from tandem.core.request import Limits
from tandem.core.sampling import MAX_END_TOKENS, SamplingParams
from tandem.text.chat import ChatTemplate, Message
from tandem.text.config import TokenizerConfig
from tandem.text.tokenizer import Tokenizer, load_tokenizer

_MOST_CHARACTERS_PER_TOKEN = 32  # on average over a prompt; prose has about 4


class Prompter:
    """A model with no tokenizer still serves token ids."""

    def __init__(self, folder: Path, vocab_size: int, max_model_len: int) -> None:
        config = TokenizerConfig.read(folder)
        self.tokenizer = load_tokenizer(folder, config)
        self._template = ChatTemplate.load(folder, config)
        self._vocab_size = vocab_size
        self._max_model_len = max_model_len
        ends: set[int | None] = {*configured_end_tokens(folder)}
        if self.tokenizer and config.eos_token:
            ends.add(self.tokenizer.token_id(config.eos_token))
        self._end_tokens = frozenset(t for t in ends if t is not None and 0 <= t < vocab_size)
        if len(self._end_tokens) > MAX_END_TOKENS // 2:  # the other half is for stop_token_ids
            raise TandemError(f"the model names more than {MAX_END_TOKENS // 2} end tokens")

    def limits(self, pool_tokens: int) -> Limits:
        return Limits(self._vocab_size, self._end_tokens, self._max_model_len, pool_tokens)

    def encode(self, prompt: str | Sequence[int], params: SamplingParams) -> Sequence[int]:
        if params.stop:
            self._tokenizer_for("stop")
        if isinstance(prompt, str):
            return self._encode("prompt", prompt, add_special_tokens=True)
        return prompt

    def encode_chat(self, messages: Sequence[Message]) -> list[int]:
        # The template writes the BOS token if the model wants one.
        return self._encode("messages", self.render_chat(messages), add_special_tokens=False)

    def render_chat(self, messages: Sequence[Message]) -> str:
        if self._template is None:
            raise RequestError(
                "messages", "messages need a chat template and the model has none; send a prompt"
            )
        return self._template.render(messages)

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
        return self._tokenizer_for(field).encode(text, add_special_tokens)

    def _tokenizer_for(self, field: str) -> Tokenizer:
        if self.tokenizer is None:
            raise RequestError(
                field, f"{field} is text, but the model has no tokenizer; use token ids"
            )
        return self.tokenizer
