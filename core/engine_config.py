"""The settings of one engine, which `tandem.LLM` and `tandem serve` both take."""

import os
from pathlib import Path
from random import Random, SystemRandom
from typing import Literal

from pydantic import Field, ValidationInfo, field_validator

from tandem.core.files import read_text
from tandem.core.lora_settings import LoraSettings
from tandem.core.media_settings import MediaSettings
from tandem.core.model_settings import ModelSettings
from tandem.core.parallel import MAX_RANKS, MAX_TENSOR_RANKS, ParallelConfig
from tandem.core.source_settings import TextSettings

# The first three round a checkpoint as it loads. The others are vLLM's names for stored formats.
Quantization = Literal[
    "wint8", "wint4", "fp8", "fbgemm_fp8", "awq", "awq_marlin", "auto_awq", "gptq", "gptq_marlin",
    "auto_gptq", "moe_wna16", "auto-round", "inc", "compressed-tensors", "modelopt", "modelopt_fp4",
    "modelopt_mixed", "quark", "mxfp4", "gpt_oss_mxfp4",
]  # fmt: skip
KVCacheDType = Literal["auto", "int8", "fp8"]
ToolFormatName = Literal[
    "hermes",
    "llama3_json",
    "ernie45",
    "deepseek_v3",
    "deepseek_v31",
    "qwen3_coder",
    "pangu",
    "mistral",
    "phi4_mini_json",
    "glm45",
    "kimi_k2",
    "minimax_m2",
    "gemma4",
    "openai",
]

MAX_DRAFTS = 4


class EngineConfig(LoraSettings, MediaSettings, TextSettings, ModelSettings):
    quantization: Quantization | None = Field(
        default=None,
        description="wint8, wint4 and fp8 quantize the layers' weights as they load. A quantized "
        "checkpoint needs no flag; the other values only confirm its format.",
    )
    kv_cache_dtype: KVCacheDType = Field(
        default="auto",
        description="auto is bfloat16 on a GPU and float32 on the CPU. int8 and fp8 (E4M3) have "
        "a scale per token and head.",
    )
    block_size: int = Field(default=16, ge=1, le=256, description="Tokens in a KV block.")
    num_blocks: int | None = Field(
        default=None, ge=1, description="KV blocks per actor. Default: from free memory."
    )
    kv_cache_ratio: float = Field(
        default=0.9,
        gt=0,
        le=1,
        description="The share of a pool open to new prompts; the rest is room to grow.",
    )
    enable_prefix_caching: bool = Field(
        default=True, description="Reuse the KV blocks of earlier prompts that start the same."
    )
    kv_offloading_size: float | None = Field(
        default=None,
        ge=0,
        description="GiB of host memory behind each attention group's prefix cache; 0 for none. "
        "Default: when serving on a GPU, a share of the free memory.",
    )
    max_model_len: int | None = Field(
        default=None, ge=2, description="Prompt and output tokens. Default: the model's limit."
    )
    max_num_seqs: int | None = Field(
        default=None,
        ge=1,
        le=4096,
        description="Requests that an actor runs at once. Default: 256 on a GPU, 64 on the CPU.",
    )
    max_num_batched_tokens: int | None = Field(
        default=None,
        ge=1,
        le=65536,
        description="Maximum tokens in a step. Default: 256 on the CPU; 8192 on a GPU, or 16384 "
        "for a text model with no sliding window and a hidden size of up to 1024.",
    )
    target_itl_ms: float | None = Field(
        default=None,
        gt=0,
        le=3_600_000,
        description="The longest gap between a stream's tokens that prompts may cause. "
        "Default: from the model and the device.",
    )
    encoder_cache_tokens: int = Field(
        default=16384,
        ge=1,
        le=1 << 20,
        description="Encoded image tokens that an actor keeps; no fewer than one step needs.",
    )
    gpu_memory_utilization: float = Field(
        default=0.9, gt=0, le=1, description="The share of a GPU that its actors divide."
    )
    num_threads: int | None = Field(
        default=None, ge=1, le=1024, description="CPU threads per rank. Default: from the cores."
    )
    tensor_parallel_size: int = Field(
        default=1,
        ge=1,
        le=MAX_TENSOR_RANKS,
        description="Tensor-parallel ranks of an attention group.",
    )
    data_parallel_size: int = Field(
        default=1,
        ge=1,
        le=MAX_RANKS,
        description="Attention groups of an actor, each with its own requests and KV cache. They "
        "share the experts.",
    )
    enable_expert_parallel: bool = Field(
        default=False, description="Give each rank whole experts, and not a slice of every one."
    )
    num_redundant_experts: int = Field(
        default=0,
        ge=0,
        le=4096,
        description="With expert parallelism: further copies of each layer's busiest experts.",
    )
    expert_tokens: Path | None = Field(
        default=None,
        description="A saved /metrics page, whose counts place the redundant experts at first.",
    )
    deterministic: bool = Field(
        default=False, description="On a GPU, give the same bits whatever the batch, as a CPU does."
    )
    speculative: Literal["ngram", "mtp", "eagle3"] | None = Field(
        default=None,
        description="Speculative decoding, with n-grams, an MTP head or an EAGLE-3 head.",
    )
    num_speculative_tokens: int | None = Field(
        default=None,
        ge=1,
        le=MAX_DRAFTS,
        description="Maximum drafts in a step. Default: 2 for mtp, 3 for eagle3, 4 for ngram.",
    )
    adaptive_speculation: bool = Field(
        default=True, description="Use fewer draft tokens, or none, where they would not pay."
    )
    mtp_weights: Path | None = Field(
        default=None,
        description="The MTP head's folder or file, by default the model's own. For eagle3, the "
        "head's folder or Hugging Face name.",
    )
    enable_sleep_mode: bool = Field(
        default=False,
        description="A sleep at level 1 keeps the processes and a host copy of the weights, so "
        "that waking is quick. Ray's GPUs stay reserved.",
    )
    chat_template: Path | str | None = Field(
        default=None, description="A Jinja file, or its text, in place of the model's template."
    )
    tool_call_parser: ToolFormatName | None = Field(
        default=None, description="The format of tool calls. Default: from the chat template."
    )
    seed: int | None = Field(
        default=None,
        ge=0,
        description="Fixes the series of seeds for requests that have none. Default: random.",
    )

    def read_chat_template(self) -> str | None:
        template = self.chat_template
        return read_text(template) if isinstance(template, Path) else template

    def request_seeds(self) -> Random:
        """Where requests without a seed draw theirs, in the order that they come."""
        return SystemRandom() if self.seed is None else Random(self.seed)

    @property
    def parallel(self) -> ParallelConfig:
        sizes = self.tensor_parallel_size, self.data_parallel_size
        return ParallelConfig.of(*sizes, self.enable_expert_parallel, self.num_redundant_experts)

    @property
    def max_drafts(self) -> int:
        defaults = {None: 0, "mtp": 2, "eagle3": 3, "ngram": 4}
        return self.num_speculative_tokens or defaults[self.speculative]

    @property
    def has_quick_sleep(self) -> bool:
        return self.enable_sleep_mode

    @property
    def sizes_steps_by_time(self) -> bool:
        """Not by default for `LLM`, which has no streams."""
        return self.target_itl_ms is not None

    @field_validator("chat_template", mode="before")
    @classmethod
    def _as_file_or_text(cls, given: object) -> object:
        if not isinstance(given, str):
            return given
        is_text = ("{{" in given or "{%" in given) and not os.path.isfile(given)
        return given if is_text else Path(given)

    @field_validator("num_speculative_tokens")
    @classmethod
    def _needs_a_proposer(cls, count: int | None, info: ValidationInfo) -> int | None:
        if count and not info.data.get("speculative"):
            raise ValueError("it needs --speculative")
        return count

    @field_validator("num_redundant_experts")
    @classmethod
    def _needs_expert_parallel(cls, count: int, info: ValidationInfo) -> int:
        tensor, data = (info.data.get(f"{kind}_parallel_size", 1) for kind in ("tensor", "data"))
        parallel = ParallelConfig.of(tensor, data, info.data.get("enable_expert_parallel", False))
        if count and not parallel.expert:
            raise ValueError("it needs --enable-expert-parallel, and more than one rank")
        return count

    @field_validator("mtp_weights")
    @classmethod
    def _needs_a_head(cls, path: Path | None, info: ValidationInfo) -> Path | None:
        if path and info.data.get("speculative") not in ("mtp", "eagle3"):
            raise ValueError("it needs --speculative mtp or eagle3")
        return path

    @field_validator("kv_offloading_size")
    @classmethod
    def _needs_a_prefix_cache(cls, gib: float | None, info: ValidationInfo) -> float | None:
        if gib and not info.data.get("enable_prefix_caching", True):
            raise ValueError("it holds cached prefixes, so drop it or --no-enable-prefix-caching")
        return gib

    @field_validator("block_size")
    @classmethod
    def _power_of_two(cls, size: int) -> int:
        if size & (size - 1):
            raise ValueError("it must be a power of two")
        return size
