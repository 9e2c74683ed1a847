"""Text to token ids and back, from tokenizer.json or from the files of older tokenizers."""

import json
import re
import sys
from collections.abc import Collection, Sequence
from itertools import groupby
from pathlib import Path
from typing import Protocol

import sentencepiece
import tokenizers
from llguidance import TokenizerWrapper

from tandem.core.errors import TandemError
from tandem.core.files import read_text
from tandem.text.tokenization.added_tokens import add_configured_tokens
from tandem.text.tokenization.byte_level_bpe import read_byte_level_bpe
from tandem.text.tokenization.config import TokenizerConfig
from tandem.text.tokenization.errors import TooManyTokens
from tandem.text.tokenization.llguidance_adapter import SPECIAL_MARK, wrap_for_llguidance
from tandem.text.tokenization.tiktoken_vocabulary import TiktokenTokenizer

# normalizer_spec { add_dummy_prefix: false }. Appending to a protocol buffer overrides its fields.
_NO_LEADING_SPACE = b"\x1a\x02\x18\x00"
_HTML_TAG = re.compile(r"</?(h[1-6]|[a-z]+)>")


class Tokenizer(Protocol):
    special_ids: frozenset[int]  # these never show in generated text
    added_ids: frozenset[int]  # these are found in text as they are written, special or not
    size: int  # one more than the highest id

    def encode(self, text: str, add_special_tokens: bool, limit: int = sys.maxsize) -> list[int]:
        """Raises TooManyTokens past the limit."""

    def encode_continuation(self, text: str) -> list[int]:
        """Encodes as in the middle of a text: adds no leading space and no special tokens."""

    def decode(self, ids: Sequence[int]) -> str:
        """Ids that the tokenizer lacks give no text; a model's vocabulary is often padded."""

    def token_id(self, token: str) -> int | None: ...

    def llguidance_source(self, vocab_size: int, tags: Collection[str]) -> str | TokenizerWrapper:
        """What llguidance builds its own tokenizer from. No text of a grammar matches `tags`, if
        they are added tokens."""


def load_tokenizer(folder: Path, config: TokenizerConfig) -> Tokenizer | None:
    """None if the folder has no tokenizer. Only a library's parse error is blamed on the file."""
    loaders = (
        ("tokenizer.json", JsonTokenizer.read, tokenizers, Exception),
        ("tokenizer.model", SentencePieceTokenizer, sentencepiece, RuntimeError),
        ("vocab.json", JsonTokenizer.read_vocab_and_merges, tokenizers, Exception),
    )
    for name, read, library, parse_error in loaders:
        if (path := folder / name).exists():
            try:
                return read(path, config)
            except TandemError:
                raise
            except OSError as error:
                raise TandemError(f"cannot read {path}: {error.strerror or error}") from error
            except Exception as error:
                if type(error) is parse_error:
                    raise TandemError(f"{path} is damaged: {error}") from error
                raise TandemError(
                    f"Tandem cannot use {library.__name__} {library.__version__} ({error!r}); "
                    "`pip check` shows whether that is a version that it supports"
                ) from error
    path = folder / "tiktoken.model"
    return TiktokenTokenizer(path, config) if path.exists() else None


class JsonTokenizer:
    """A tokenizer of Hugging Face's `tokenizers`."""

    @classmethod
    def read(cls, path: Path, config: TokenizerConfig) -> "JsonTokenizer":
        tokenizer = tokenizers.Tokenizer.from_str(read_text(path))
        add_configured_tokens(tokenizer, config)
        return cls(tokenizer, config)

    @classmethod
    def read_vocab_and_merges(cls, path: Path, config: TokenizerConfig) -> "JsonTokenizer":
        return cls(read_byte_level_bpe(path, config), config)

    def __init__(self, tokenizer: tokenizers.Tokenizer, config: TokenizerConfig) -> None:
        self._tokenizer = tokenizer
        # Left over from training in many files, and they would change prompts silently.
        self._tokenizer.no_truncation()
        self._tokenizer.no_padding()
        added = self._tokenizer.get_added_tokens_decoder()
        named = (self.token_id(token) for token in config.named_tokens().values())
        self.special_ids = frozenset(
            {i for i, token in added.items() if token.special} | {i for i in named if i in added}
        )
        self.added_ids = frozenset(added)
        self.size = max(
            tokenizer.get_vocab_size(with_added_tokens=False), max(added, default=0) + 1
        )

    def encode(self, text: str, add_special_tokens: bool, limit: int = sys.maxsize) -> list[int]:
        # The batch form releases the GIL.
        [encoding] = self._tokenizer.encode_batch_fast(
            [text], add_special_tokens=add_special_tokens
        )
        if len(encoding) > limit:
            raise TooManyTokens(len(encoding))
        return encoding.ids

    def encode_continuation(self, text: str) -> list[int]:
        prefix_ids, ids = self.encode("\x02", False), self.encode(f"\x02{text}", False)
        if ids[: len(prefix_ids)] == prefix_ids:
            return ids[len(prefix_ids) :]
        return self.encode(text, False)

    def decode(self, ids: Sequence[int]) -> str:
        if len(ids) > 1024:
            return self._tokenizer.decode_batch([ids], skip_special_tokens=False)[0]
        return self._tokenizer.decode(ids, skip_special_tokens=False)

    def llguidance_source(self, vocab_size: int, tags: Collection[str]) -> str:
        """llguidance refuses a tokenizer with more tokens than the model has. And it keeps every
        added token in angle brackets out of texts, though Gemma's `<table>` and `<b>` are text."""
        model = self._tokenizer.model
        unlisted = {
            i
            for i, token in self._tokenizer.get_added_tokens_decoder().items()
            if i >= vocab_size
            or (
                _HTML_TAG.fullmatch(token.content)
                and not (i in self.special_ids or token.content in tags)
                and model.token_to_id(token.content) == i
            )
        }
        if not unlisted:
            return self._tokenizer.to_str()
        parts = json.loads(self._tokenizer.to_str())
        added = [token for token in parts["added_tokens"] if token["id"] not in unlisted]
        return json.dumps(parts | {"added_tokens": added})

    def token_id(self, token: str) -> int | None:
        return self._tokenizer.token_to_id(token)


class SentencePieceTokenizer:
    """A tokenizer.model with no tokenizer.json.

    SentencePiece never finds control tokens in text. So we split the text at those and at added
    tokens, the "atomic" ones, and give it only the runs between them.
    """

    def __init__(self, path: Path, config: TokenizerConfig) -> None:
        self._pieces = pieces = sentencepiece.SentencePieceProcessor(model_file=str(path))
        proto = path.read_bytes() + _NO_LEADING_SPACE
        self._no_prefix_pieces = sentencepiece.SentencePieceProcessor(model_proto=proto)
        self._after_atomic = pieces if config.legacy else self._no_prefix_pieces
        self._size = pieces.vocab_size()

        control = {pieces.id_to_piece(i): i for i in range(self._size) if pieces.is_control(i)}
        added = {token.content: i for i, token in config.added_tokens_decoder.items()}
        self._atomic_ids = control | config.added_tokens | added
        named = config.special_tokens()
        new = [token for token in named if self.token_id(token.content) is None]
        first_free = max(self._size, max(self._atomic_ids.values(), default=0) + 1)
        self._atomic_ids |= {token.content: i for i, token in enumerate(new, first_free)}
        special = {*control, *(token.content for token in named)}
        special |= {
            token.content for token in config.added_tokens_decoder.values() if token.special
        }
        special_ids = {t: i for t in special if (i := self.token_id(t)) is not None}
        self._atomic_ids |= special_ids
        self.special_ids = frozenset(special_ids.values())
        self._text_of = {i: token for token, i in self._atomic_ids.items()}
        self.added_ids = frozenset(self._text_of)
        self.size = max(self._size, max(self._text_of, default=0) + 1)
        listed = [*new, *config.added_tokens_decoder.values()]
        self._stripping = {token.content: token for token in listed if token.lstrip or token.rstrip}
        longest_first = sorted(filter(None, self._atomic_ids), key=len, reverse=True)
        self._splitter = re.compile(f"({'|'.join(map(re.escape, longest_first)) or '(?!)'})")

        bos = self.token_id(config.bos_token) if config.bos_token else pieces.bos_id()
        if bos is not None and bos >= first_free and "add_bos_token" not in config.model_fields_set:
            bos = None  # nothing asks for it, and it may be left over from another model
        self._bos_ids = [bos] if config.add_bos_token and bos is not None and bos >= 0 else []

    def encode(self, text: str, add_special_tokens: bool, limit: int = sys.maxsize) -> list[int]:
        ids = list(self._bos_ids) if add_special_tokens else []
        for index, part in enumerate(self._split(text)):
            if index % 2:
                ids.append(self._atomic_ids[part])
            else:
                ids += (self._after_atomic if index else self._pieces).encode(part)
        if len(ids) > limit:
            raise TooManyTokens(len(ids))
        return ids

    def _split(self, text: str) -> list[str]:
        """Runs of text and atomic tokens in turn, without the spaces that a token strips."""
        parts = self._splitter.split(text)
        for index in range(1, len(parts), 2) if self._stripping else ():
            if token := self._stripping.get(parts[index]):
                before, after = parts[index - 1], parts[index + 1]
                parts[index - 1] = before.rstrip() if token.lstrip else before
                parts[index + 1] = after.lstrip() if token.rstrip else after
        return parts

    def encode_continuation(self, text: str) -> list[int]:
        return self._no_prefix_pieces.encode(text)

    def decode(self, ids: Sequence[int]) -> str:
        text = ""
        for is_atomic, run in groupby(ids, self._text_of.__contains__):
            if is_atomic:
                text += "".join(self._text_of[i] for i in run)
                continue
            known = [i for i in run if i < self._size]
            # SentencePiece drops a leading space, which is right only at the very start.
            anchor = [self._pieces.unk_id()] if text else []
            text += self._pieces.decode(anchor + known)[len(self._pieces.decode(anchor)) :]
        return text

    def token_id(self, token: str) -> int | None:
        if token in self._atomic_ids:
            return self._atomic_ids[token]
        found = self._pieces.piece_to_id(token)
        return found if self._pieces.id_to_piece(found) == token else None

    def llguidance_source(self, vocab_size: int, tags: Collection[str]) -> TokenizerWrapper:
        tokens = [*map(self._token_bytes, range(vocab_size))]
        return wrap_for_llguidance(tokens, self.encode_continuation)

    def _token_bytes(self, token: int) -> bytes:
        pieces = self._pieces
        if token in self._text_of or token >= self._size or pieces.is_unknown(token):
            return SPECIAL_MARK + self._text_of.get(token, f"<[{token}]>").encode()
        piece = pieces.id_to_piece(token)
        return (
            bytes.fromhex(piece[3:5]) if pieces.is_byte(token) else piece.replace("▁", " ").encode()
        )
