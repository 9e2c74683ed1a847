"""Tandem serves large language models on Ray, with prefill and decode on separate actors."""

from typing import TYPE_CHECKING

from tandem.core.errors import RequestError, TandemError
from tandem.core.sampling_params import SamplingParams

if TYPE_CHECKING:
    from tandem.llm import LLM, CompletionOutput, LoRARequest, RequestOutput, ToolCall

__all__ = [
    "LLM",
    "CompletionOutput",
    "LoRARequest",
    "RequestError",
    "RequestOutput",
    "SamplingParams",
    "TandemError",
    "ToolCall",
]


def __getattr__(name: str) -> object:
    """Every process of a cluster imports this package, and few of them need an engine."""
    if name not in __all__:
        raise AttributeError(f"module 'tandem' has no attribute {name!r}")
    from tandem import llm

    return getattr(llm, name)
