"""The flags of `tandem plan`. It imports little, since --help needs it."""

import math
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Annotated, Any

import typer

from tandem.commands.plan.gpus import GPUS, find_gpu
from tandem.commands.plan.machines import NETWORK_GBITS, NETWORK_LATENCY_US, Machines
from tandem.commands.vllm_flags.flag import Flag
from tandem.commands.vllm_flags.serve_command import flag_name, read_file_flags, translate_flags
from tandem.core.config import ServeConfig
from tandem.core.errors import TandemError

DEFAULT_TARGETS = {"target_ttft_ms": 2000.0, "target_itl_ms": 50.0}
_MAX_TOKENS = 1 << 24


def _flag(group: str, text: str, **details: Any) -> Any:
    return typer.Option(help=text, rich_help_panel=group, **details)


def _serve_flag(name: str, **details: Any) -> Any:
    return _flag("As for serve", ServeConfig.model_fields[name].description or "", **details)


def _layout_flag(name: str) -> Any:
    text = ServeConfig.model_fields[name].description or ""
    return _flag("A layout to evaluate, as for serve. Default: the best is searched for", text)


@dataclass(frozen=True, kw_only=True)
class PlanFlags:
    model: Annotated[
        str | None, typer.Argument(help="A Hugging Face name, a folder, or its config.json itself.")
    ] = None
    config: Annotated[
        Path | None, typer.Option(help="A YAML file of serve's settings. Flags override it.")
    ] = None

    gpu: Annotated[str, _flag("Hardware", f"One of {', '.join(GPUS)}.")]
    gpus: Annotated[
        int | None,
        _flag("Hardware", "How many in all. Default: 1, or what a layout takes.", min=1, max=4096),
    ] = None
    gpus_per_node: Annotated[int, _flag("Hardware", "The last may have fewer.", min=1, max=64)] = 8
    network_gbits: Annotated[
        float, _flag("Hardware", "Gbit/s between nodes, for each GPU.", min=0.1, max=100_000)
    ] = NETWORK_GBITS
    network_latency_us: Annotated[
        float, _flag("Hardware", "What each further node adds to a collective.", min=0, max=1e6)
    ] = NETWORK_LATENCY_US

    input_tokens: Annotated[int, _flag("Load", "Of each prompt.", min=1, max=_MAX_TOKENS)] = 1024
    output_tokens: Annotated[int, _flag("Load", "Of each answer.", min=1, max=_MAX_TOKENS)] = 256
    target_ttft_ms: Annotated[
        float | None, _flag("Load", "The limit on the time to first token. Default: 2000.")
    ] = None
    target_itl_ms: Annotated[
        float | None, _flag("Load", "The limit on a request's p99 gap. Default: 50.")
    ] = None

    prefill: Annotated[int | None, _layout_flag("prefill")] = None
    decode: Annotated[int | None, _layout_flag("decode")] = None
    tensor_parallel_size: Annotated[int | None, _layout_flag("tensor_parallel_size")] = None
    data_parallel_size: Annotated[int | None, _layout_flag("data_parallel_size")] = None
    enable_expert_parallel: Annotated[bool | None, _layout_flag("enable_expert_parallel")] = None
    num_redundant_experts: Annotated[int | None, _layout_flag("num_redundant_experts")] = None
    prefill_tensor_parallel_size: Annotated[
        int | None, _layout_flag("prefill_tensor_parallel_size")
    ] = None
    prefill_data_parallel_size: Annotated[
        int | None, _layout_flag("prefill_data_parallel_size")
    ] = None
    prefill_enable_expert_parallel: Annotated[
        bool | None, _layout_flag("prefill_enable_expert_parallel")
    ] = None
    prefill_num_redundant_experts: Annotated[
        int | None, _layout_flag("prefill_num_redundant_experts")
    ] = None

    quantization: Annotated[str | None, _serve_flag("quantization")] = None
    kv_cache_dtype: Annotated[str | None, _serve_flag("kv_cache_dtype")] = None
    max_model_len: Annotated[str | None, _serve_flag("max_model_len", metavar="SIZE")] = None
    max_num_seqs: Annotated[int | None, _serve_flag("max_num_seqs")] = None
    max_num_batched_tokens: Annotated[int | None, _serve_flag("max_num_batched_tokens")] = None
    deterministic: Annotated[bool | None, _serve_flag("deterministic")] = None
    gpu_memory_utilization: Annotated[float | None, _serve_flag("gpu_memory_utilization")] = None
    speculative: Annotated[str | None, _serve_flag("speculative")] = None
    num_speculative_tokens: Annotated[int | None, _serve_flag("num_speculative_tokens")] = None
    mtp_weights: Annotated[str | None, _serve_flag("mtp_weights")] = None
    hf_overrides: Annotated[str | None, _serve_flag("hf_overrides", metavar="JSON")] = None
    revision: Annotated[str | None, _serve_flag("revision")] = None

    as_json: Annotated[bool, typer.Option("--json", help="Print JSON, not tables.")] = False

    @property
    def request_tokens(self) -> int:
        return self.input_tokens + self.output_tokens

    def serve_settings(self) -> dict[str, Any]:
        """Those of `tandem serve` that have a value here, but for the model."""
        names = [f.name for f in fields(self) if f.name in ServeConfig.model_fields]
        given = {name: value for name in names if (value := getattr(self, name)) is not None}
        given.pop("model", None)
        return given

    def machines(self, default_gpus: int = 1) -> Machines:
        network = self.network_gbits, self.network_latency_us
        return Machines(find_gpu(self.gpu), self.gpus or default_gpus, self.gpus_per_node, *network)

    def checked_config(self) -> ServeConfig:
        """Refuses what is wrong whatever the model."""
        self.machines()
        flags = read_file_flags(self.config.expanduser()) if self.config else []
        given = ({} if self.model is None else {"model": self.model}) | self.serve_settings()
        config, _ = translate_flags([*flags, *(Flag(n, given[n], flag_name(n)) for n in given)])
        if self.request_tokens > (config.max_model_len or math.inf):
            raise TandemError(
                f"--input-tokens and --output-tokens add up to {self.request_tokens:,}, but "
                f"--max-model-len is {config.max_model_len:,}; lower them or raise it"
            )
        for name, assumed in ("device", "cuda"), ("actors_per_device", 1), ("num_blocks", None):
            if (value := getattr(config, name)) not in (None, assumed):
                raise TandemError(
                    f"{self.config} sets {name.replace('_', '-')} to {value}, but a plan gives "
                    "each rank a whole GPU and its free memory; plan with a copy that lacks it"
                )
        return config
