"""Logprobs in OpenAI's forms for chats and for completions, and in vLLM's for prompts."""

from collections.abc import Callable, Iterable, Sequence
from functools import lru_cache, partial
from itertools import accumulate
from typing import NamedTuple

from tandem.cluster.ingress.api.json_encoding import Json
from tandem.core.output_tokens import TopLogprobs

_LOWEST_LOGPROB = -9999.0  # JSON has neither infinity nor NaN
_CACHED_TOKENS = 1 << 16


class ScoredToken(NamedTuple):
    token: int
    logprob: float | None  # a prompt's first token has none
    top: TopLogprobs


class TokenFormatter:
    """Writes tokens as their text if it has `token_bytes`, and otherwise as their ids."""

    def __init__(self, token_bytes: Callable[[int], bytes] | None) -> None:
        self._token_bytes = token_bytes
        self._spell = lru_cache(_CACHED_TOKENS)(partial(_spell, token_bytes))

    def chat_logprobs(self, entries: Iterable[ScoredToken]) -> list[Json]:
        return [
            self._entry(token, logprob or 0) | {"top_logprobs": [self._entry(*t) for t in top]}
            for token, logprob, top in entries
        ]

    def ranked_logprobs(self, entry: ScoredToken) -> Json | None:
        """By token id, the prompt's own token first. Its rank is known only among the top ones."""
        if entry.logprob is None:
            return None
        ranks = {token: rank for rank, (token, _) in enumerate(entry.top, 1)}
        return {
            str(token): {
                "logprob": _finite(logprob),
                "rank": ranks.get(token),
                "decoded_token": self.token_string(token),
            }
            for token, logprob in ((entry.token, entry.logprob), *entry.top)
        }

    def completion_logprobs(self, entries: Sequence[ScoredToken], offsets: list[int]) -> Json:
        """The chosen token is always among the top ones."""
        return {
            "tokens": [self.token_string(entry.token) for entry in entries],
            "token_logprobs": [None if p is None else _finite(p) for _, p, _ in entries],
            "top_logprobs": [
                None
                if p is None
                else {self.token_string(t): _finite(x) for t, x in (*top, (token, p))}
                for token, p, top in entries
            ],
            "text_offset": offsets,
        }

    def offsets(self, tokens: Iterable[int], start: int, hidden: frozenset[int]) -> list[int]:
        """Where each token begins in the text, and where the last one ends."""
        token_bytes = self._token_bytes
        widths = (
            sum(byte & 0xC0 != 0x80 for byte in token_bytes(token))
            if token_bytes and token not in hidden
            else 0
            for token in tokens
        )
        return list(accumulate(widths, initial=start))

    def _entry(self, token: int, logprob: float) -> Json:
        text, data = self._spell(token)
        values = None if data is None else list(data)
        return {"token": text, "logprob": _finite(logprob), "bytes": values}

    def token_string(self, token: int) -> str:
        return self._spell(token)[0]


def _spell(token_bytes: Callable[[int], bytes] | None, token: int) -> tuple[str, bytes | None]:
    if token_bytes is None:
        return f"token_id:{token}", None
    data = token_bytes(token)
    try:
        return data.decode(), data
    except UnicodeDecodeError:  # as OpenAI writes a part of a character
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data), data


def _finite(logprob: float) -> float:
    return logprob if logprob > _LOWEST_LOGPROB else _LOWEST_LOGPROB
