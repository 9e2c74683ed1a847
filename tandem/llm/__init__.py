"""Batch generation in one process: the decode role with local prefill, and no Ray."""

from tandem.llm.adapters import LoRARequest
from tandem.llm.llm import LLM
from tandem.llm.outputs import CompletionOutput, RequestOutput, ToolCall

__all__ = ["LLM", "CompletionOutput", "LoRARequest", "RequestOutput", "ToolCall"]
