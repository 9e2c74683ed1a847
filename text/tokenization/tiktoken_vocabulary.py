"""Kimi's tokenizer, from tiktoken.model and the settings. The folder's own code is never run."""

import base64
import re
import sys
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path

from llguidance import TokenizerWrapper

from tandem.core.errors import TandemError, short_repr
from tandem.core.files import read_text
from tandem.text.tokenization.config import TokenizerConfig
from tandem.text.tokenization.errors import TooManyTokens
from tandem.text.tokenization.llguidance_adapter import SPECIAL_MARK, wrap_for_llguidance

# The file has only the ranks. The class fixes how text is split into words, and how many ids
# after the ranks are kept for added tokens.
_CLASS = "TikTokenTokenizer"
_RESERVED_IDS = 256
_UPPER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]"
_LOWER = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]"
_LEAD, _CONTRACTION = r"[^\r\n\p{L}\p{N}]?", r"(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
_WORDS = (
    rf"\p{{Han}}+|{_LEAD}{_UPPER}*{_LOWER}+{_CONTRACTION}|{_LEAD}{_UPPER}+{_LOWER}*{_CONTRACTION}"
    r"|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
# A very long word overflows the stack of tiktoken's matcher, so the class cuts runs at this length.
_MAX_RUN = 25_000
_RUNS = re.compile(rf"(?<!\s)\s{{{_MAX_RUN + 1},}}|(?<!\S)\S{{{_MAX_RUN + 1},}}")


class TiktokenTokenizer:
    def __init__(self, path: Path, config: TokenizerConfig) -> None:
        import tiktoken  # few models need it, and it takes a while

        if config.tokenizer_class != _CLASS:
            raise TandemError(
                f"{path.parent} has {path.name} but no tokenizer.json, and its tokenizer_class is "
                f"{short_repr(config.tokenizer_class)}, not {_CLASS}, so nothing says how text is "
                "split; name a tokenizer that has tokenizer.json with --tokenizer"
            )
        self._ranks = _read_ranks(path)
        names = _added_names(path, len(self._ranks), config)
        self._added = {text: index for index, text in names.items()}
        self._allowed = frozenset(self._added)
        self._bytes = dict(zip(self._ranks.values(), self._ranks, strict=True))
        self._bytes |= {index: text.encode() for index, text in names.items()}
        self._encoding = tiktoken.Encoding(
            path.name, pat_str=_WORDS, mergeable_ranks=self._ranks, special_tokens=self._added
        )
        special = {token.content for token in config.special_tokens()}
        listed = config.added_tokens_decoder.items()
        plain = {i for i, token in listed if not (token.special or token.content in special)}
        self.added_ids = frozenset(names)
        self.special_ids = self.added_ids - plain
        self.size = max(names) + 1

    def encode(self, text: str, add_special_tokens: bool, limit: int = sys.maxsize) -> list[int]:
        """The class adds no token of its own."""
        ids: list[int] = []
        for part in self._parts(text):
            ids += self._encoding.encode(part, allowed_special=self._allowed, disallowed_special=())
        if len(ids) > limit:
            raise TooManyTokens(len(ids))
        return ids

    def encode_continuation(self, text: str) -> list[int]:
        return [i for part in self._parts(text) for i in self._encoding.encode_ordinary(part)]

    def decode(self, ids: Sequence[int]) -> str:
        return b"".join([self._bytes.get(i, b"") for i in ids]).decode(errors="replace")

    def token_id(self, token: str) -> int | None:
        return self._added.get(token, self._ranks.get(token.encode(errors="surrogatepass")))

    def llguidance_source(self, vocab_size: int, tags: Collection[str]) -> TokenizerWrapper:
        tokens = [
            SPECIAL_MARK * (i >= len(self._ranks)) + self._bytes.get(i, b"<[%d]>" % i)
            for i in range(vocab_size)
        ]
        return wrap_for_llguidance(tokens, self.encode_continuation)

    def _parts(self, text: str) -> Iterator[str]:
        start = 0
        for run in _RUNS.finditer(text) if len(text) > _MAX_RUN else ():
            for cut in range(run.start() + _MAX_RUN, run.end(), _MAX_RUN):
                end = max(self._outside_tokens(text, cut), start)
                yield text[start:end]
                start = end
        yield text[start:]

    def _outside_tokens(self, text: str, cut: int) -> int:
        """The cut, or the start of the added token that it would split."""
        starts = (
            text.find(token, max(cut - len(token) + 1, 0), cut + len(token) - 1)
            for token in self._added
        )
        return next((start for start in starts if start >= 0), cut)


def _read_ranks(path: Path) -> dict[bytes, int]:
    """Each line has a token's bytes in Base64, and its rank, which is also its id."""
    ranks: dict[bytes, int] = {}
    for number, line in enumerate(read_text(path).splitlines(), 1):
        if not (fields := line.split()):
            continue
        try:
            text, rank = fields
            token, index = base64.b64decode(text, validate=True), int(rank)
        except ValueError:
            is_pointer = "git-lfs" in line
            raise TandemError(
                f"{path} is damaged: line {number} is {short_repr(line)}, not a token in Base64 "
                f"and its rank; {'run `git lfs pull`' if is_pointer else 'download it again'}"
            ) from None
        if token in ranks:
            raise TandemError(
                f"{path} is damaged: line {number} repeats a token; download it again"
            )
        ranks[token] = index
    if lacking := {*range(len(ranks))}.difference(ranks.values()):
        raise TandemError(f"{path} is damaged: no token has rank {min(lacking)}; download it again")
    if lacking := {byte for byte in range(256) if bytes([byte]) not in ranks}:
        raise TandemError(f"{path} is damaged: no token is byte {min(lacking)}; download it again")
    return ranks


def _added_names(path: Path, first: int, config: TokenizerConfig) -> dict[int, str]:
    """By id. The settings name only some of the reserved ones."""
    names = {index: f"<|reserved_token_{index}|>" for index in range(first, first + _RESERVED_IDS)}
    if (lowest := min(config.added_tokens_decoder, default=first)) > first:
        raise TandemError(
            f"{path} has {first:,} tokens, but the first added token of tokenizer_config.json has "
            f"the id {lowest}, so the file is cut short; download it again"
        )
    for index, token in config.added_tokens_decoder.items():
        if index not in names or not token.content:
            raise TandemError(
                f"{path} has {first:,} tokens, so added ones have ids from {first} to "
                f"{max(names)}, but tokenizer_config.json gives {short_repr(token.content)} the id "
                f"{index}; download both files again"
            )
        names[index] = token.content
    if len({*names.values()}) < len(names):
        raise TandemError(f"tokenizer_config.json in {path.parent} lists an added token twice")
    return names
