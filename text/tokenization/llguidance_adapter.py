"""Gives llguidance a tokenizer that it cannot read itself."""

from collections.abc import Callable
from dataclasses import dataclass

from llguidance import TokenizerWrapper

SPECIAL_MARK = b"\xff"  # before a special token's text, so that no literal matches it


def wrap_for_llguidance(
    tokens: list[bytes], encode: Callable[[str], list[int]]
) -> TokenizerWrapper:
    return TokenizerWrapper(_Adapter(tokens, encode))


@dataclass
class _Adapter:
    tokens: list[bytes]
    encode: Callable[[str], list[int]]
    eos_token_id: int = 0  # unused: LLTokenizer gets the end tokens as an argument
    bos_token_id: None = None

    def __call__(self, text: bytes) -> list[int]:
        return self.encode(text.decode())
