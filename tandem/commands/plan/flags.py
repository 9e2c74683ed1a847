"""The flags of `tandem plan`. It imports little, since --help needs it."""

import math
from dataclasses import dataclass, fields
from typing import Annotated, Any

import typer

from tandem.commands.plan.gpus import GPUS, find_gpu
from tandem.commands.vllm_flags.flag import Flag
from tandem.commands.vllm_flags.serve_command import flag_name, translate_flags
from tandem.core.config import ServeConfig
from tandem.core.errors import TandemError

_MAX_TOKENS = 1 << 24


def _flag(group: str, text: str, **details: Any) -> Any:
    return typer.Option(help=text, rich_help_panel=group, **details)


def _serve_flag(name: str, **details: Any) -> Any:
    return _flag("As for serve", ServeConfig.model_fields[name].description or "", **details)


@dataclass(frozen=True)
class PlanFlags:
    model: Annotated[
        str, typer.Argument(help="A Hugging Face name, a folder, or its config.json itself.")
    ]
    gpu: Annotated[str, _flag("Hardware", f"One of {', '.join(GPUS)}.")]
    gpus: Annotated[int, _flag("Hardware", "How many in all.", min=1, max=4096)] = 1
    gpus_per_node: Annotated[
        int, _flag("Hardware", "A tensor-parallel group cannot leave its node.", min=1, max=64)
    ] = 8

    input_tokens: Annotated[int, _flag("Load", "Of each prompt.", min=1, max=_MAX_TOKENS)] = 1024
    output_tokens: Annotated[int, _flag("Load", "Of each answer.", min=1, max=_MAX_TOKENS)] = 256
    target_ttft_ms: Annotated[float, _flag("Load", "The limit on the time to first token.")] = 2000
    target_itl_ms: Annotated[float, _flag("Load", "The limit on a request's p99 gap.")] = 50

    quantization: Annotated[str | None, _serve_flag("quantization")] = None
    kv_cache_dtype: Annotated[str | None, _serve_flag("kv_cache_dtype")] = None
    max_model_len: Annotated[str | None, _serve_flag("max_model_len", metavar="SIZE")] = None
    max_num_seqs: Annotated[int | None, _serve_flag("max_num_seqs")] = None
    gpu_memory_utilization: Annotated[float | None, _serve_flag("gpu_memory_utilization")] = None
    speculative: Annotated[str | None, _serve_flag("speculative")] = None
    num_speculative_tokens: Annotated[int | None, _serve_flag("num_speculative_tokens")] = None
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
        del given["model"]
        return given

    def checked_config(self) -> ServeConfig:
        """Refuses what is wrong whatever the model."""
        find_gpu(self.gpu)
        given = {"model": self.model} | self.serve_settings()
        config, _ = translate_flags([Flag(name, given[name], flag_name(name)) for name in given])
        if self.request_tokens > (config.max_model_len or math.inf):
            raise TandemError(
                f"--input-tokens and --output-tokens add up to {self.request_tokens:,}, but "
                f"--max-model-len is {config.max_model_len:,}; lower them or raise it"
            )
        return config
