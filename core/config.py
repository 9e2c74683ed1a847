"""The settings of a cluster, with those of an engine that it builds on. Each field is a flag."""

import math
import os
from collections.abc import Mapping
from random import Random, SystemRandom
from typing import Any, Literal, Self

from pydantic import Field, ValidationInfo, field_validator

from tandem.core.access_settings import VLLM_KEY_VARIABLE, AccessSettings
from tandem.core.engine_config import MAX_DRAFTS as MAX_DRAFTS
from tandem.core.engine_config import EngineConfig as EngineConfig
from tandem.core.engine_config import Quantization as Quantization
from tandem.core.engine_config import ToolFormatName as ToolFormatName
from tandem.core.errors import TandemError
from tandem.core.lora_settings import parse_lora_modules
from tandem.core.model_settings import DeviceName as DeviceName
from tandem.core.model_settings import LibraryName as LibraryName
from tandem.core.model_settings import ModelSettings as ModelSettings
from tandem.core.parallel import MAX_RANKS, ParallelConfig
from tandem.core.train_config import TrainConfig as TrainConfig

RoleName = Literal["prefill", "decode"]


class ServeConfig(AccessSettings, EngineConfig):
    host: str = Field(default="127.0.0.1", min_length=1, description="The address to listen on.")
    port: int = Field(default=8000, ge=1, le=65535, description="The port to listen on.")
    address: str | None = Field(
        default=None,
        min_length=1,
        description="A Ray cluster to join, as HOST:PORT or auto. Default: start a private one.",
    )
    detach: bool = Field(
        default=False, description="With --address: return once it is ready, and leave it running."
    )
    replace: bool = Field(
        default=False, description="With --address: update the Tandem that runs there, if any."
    )
    shutdown_timeout: float = Field(
        default=30, ge=0, le=86400, description="Seconds that running requests get at SIGTERM."
    )
    prefill: int = Field(
        default=1, ge=0, description="Prefill actors. With 0, decode actors run all prompts."
    )
    decode: int = Field(default=1, ge=1, description="Decode actors.")
    prefill_tensor_parallel_size: int | None = Field(
        default=None, ge=1, le=64, description="For prefill actors. Default: as for decode."
    )
    prefill_data_parallel_size: int | None = Field(
        default=None, ge=1, le=MAX_RANKS, description="Likewise."
    )
    prefill_enable_expert_parallel: bool | None = Field(default=None, description="Likewise.")
    prefill_num_redundant_experts: int | None = Field(
        default=None, ge=0, le=4096, description="Likewise."
    )
    api_server_count: int = Field(
        default=1, ge=1, le=64, description="Ingress replicas, which share the port."
    )
    min_remote_prefill: int = Field(
        default=64,
        ge=0,
        description="A decode actor runs a prompt itself if fewer tokens than this are uncached.",
    )
    max_num_queued_reqs: int = Field(
        default=2048, ge=1, description="Requests in flight for each ingress replica; more get 429."
    )
    max_body_memory: int = Field(
        default=256, ge=1, description="MiB of request bodies that are being read, likewise."
    )
    max_media_memory: int = Field(
        default=2048, ge=1, description="MiB of images and videos in flight, likewise."
    )
    response_store_size: int = Field(
        default=256, ge=0, description="MiB of responses that /v1/responses keeps; 0 keeps none."
    )
    kv_transport: Literal["auto", "mooncake-rdma", "mooncake-tcp"] = Field(
        default="auto", description="What to try after CUDA IPC and before Ray's object store."
    )
    rebalance: bool = Field(
        default=True, description="Let the controller move watermarks, requests and actors."
    )
    target_ttft_ms: float | None = Field(
        default=None,
        gt=0,
        le=3_600_000,
        description="The time to first token that the controller sizes the roles for. "
        "Default: from the model and the device.",
    )
    scheduling_policy: Literal["fcfs", "priority"] = Field(
        default="fcfs", description="With priority, a request may have one; lower goes first."
    )
    min_prefill: int = Field(
        default=1,
        ge=0,
        description="Minimum prefill actors, if any. With 0, prompts go wherever they finish "
        "first; that is the default on GPUs if no flag about roles is given.",
    )
    max_prefill: int | None = Field(default=None, ge=1, description="Maximum prefill actors.")
    min_decode: int = Field(default=1, ge=1, description="Minimum decode actors.")
    max_decode: int | None = Field(default=None, ge=1, description="Maximum decode actors.")
    min_actors: int | None = Field(
        default=None, ge=1, description="Minimum actors in all. Default: as at launch."
    )
    max_actors: int | None = Field(
        default=None, ge=1, description="Maximum actors in all. Default: as at launch."
    )
    actors_per_device: int | None = Field(
        default=None,
        ge=1,
        le=1000,
        description="Ranks that share a GPU, or a machine's cores. Default: so that all fit.",
    )
    served_model_name: str | tuple[str, ...] | None = Field(
        default=None, description="The name that clients use, or several. Default: MODEL."
    )
    lora_modules: str | tuple[str, ...] | None = Field(
        default=None, description="LoRA adapters to serve from the start, each as NAME=PATH."
    )
    metrics_prefix: str = Field(
        default="tandem",
        pattern="^[a-zA-Z_][a-zA-Z0-9_]*$",
        description="What metric names start with. vllm suits vLLM's dashboards and gateways.",
    )
    otlp_traces_endpoint: str | None = Field(
        default=None,
        pattern=r"^((grpc|https?)://)?[^\s/]+(/\S*)?$",
        description="An OpenTelemetry collector that gets a trace of each request.",
    )
    enable_log_requests: bool = Field(
        default=False, description="Write each request's body, prompts and all, to the log."
    )

    @classmethod
    def checked(cls, places: Mapping[str, str] | None = None, /, **settings: Any) -> Self:
        """Every way of launching comes through here, so none leaves out the key of a deployment
        that was vLLM's. Any other key wins over it."""
        if settings.get("api_key") is None and (key := os.environ.get(VLLM_KEY_VARIABLE)):
            places, settings["api_key"] = {**(places or {}), "api_key": VLLM_KEY_VARIABLE}, key
        return super().checked(places, **settings)

    def request_seeds(self) -> Random:
        """With one series, several ingress replicas would repeat each other's samples."""
        return super().request_seeds() if self.api_server_count == 1 else SystemRandom()

    @property
    def sizes_steps_by_time(self) -> bool:
        return True

    @property
    def served_model_names(self) -> tuple[str, ...]:
        """Responses and metrics have the first."""
        names = self.served_model_name or self.model
        return (names,) if isinstance(names, str) else names

    @property
    def adapter_paths(self) -> dict[str, str]:
        return {name: path for name, _, path in (x.partition("=") for x in self.lora_modules or ())}

    @property
    def has_quick_sleep(self) -> bool:
        """Mooncake holds on to the KV pool's memory."""
        return self.enable_sleep_mode and self.kv_transport == "auto"

    @property
    def places_by_cost(self) -> bool:
        """If not, every prompt of some length goes to a prefill actor."""
        return not (self.prefill and self.min_prefill)

    @property
    def local_host(self) -> str:
        """Where a process on the head node reaches the server."""
        return {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(self.host, self.host)

    @property
    def layouts(self) -> dict[RoleName, ParallelConfig]:
        return _layouts(vars(self))

    @property
    def ranks(self) -> dict[RoleName, int]:
        """Of an actor, in all its attention groups."""
        return {role: layout.ranks for role, layout in self.layouts.items()}

    @property
    def max_ranks(self) -> int:
        return max(self.ranks.values())

    @property
    def launch_ranks(self) -> int:
        return self.prefill * self.ranks["prefill"] + self.decode * self.ranks["decode"]

    @property
    def most_actors(self) -> int:
        return self.max_actors or self.prefill + self.decode

    def ranks_per_device(self, on_gpu: bool, devices: int) -> int:
        """Maximum ranks that will share a GPU, or a machine's cores."""
        given, ranks = self.actors_per_device, self.max_ranks
        if on_gpu and ranks > 1:
            if given not in (None, 1):
                raise TandemError(
                    "in an actor of several ranks each rank takes a GPU; drop --actors-per-device"
                )
            return 1
        later = self.max_actors - self.prefill - self.decode if self.max_actors else 0
        return given or max(math.ceil((self.launch_ranks + later * ranks) / max(devices, 1)), ranks)

    @field_validator("served_model_name", mode="before")
    @classmethod
    def _as_names(cls, given: object) -> object:
        """Text is one name, whatever is in it."""
        names = given if isinstance(given, list | tuple) else [given]
        if given is not None and not (names and all(isinstance(n, str) and n for n in names)):
            raise ValueError("it takes one or more names, as text that is not empty")
        return tuple(dict.fromkeys(names)) if len(names) > 1 else names[0]

    @field_validator("lora_modules", mode="before")
    @classmethod
    def _as_modules(cls, given: object, info: ValidationInfo) -> tuple[str, ...] | None:
        modules = parse_lora_modules([] if given is None else given)
        names = info.data.get("served_model_name") or info.data.get("model", ())
        for name in (names,) if isinstance(names, str) else names:
            if any(module.startswith(f"{name}=") for module in modules):
                raise ValueError(f"{name!r} is the model's own name")
        return modules or None

    @field_validator("min_prefill")
    @classmethod
    def _needs_equal_roles(cls, bound: int, info: ValidationInfo) -> int:
        if not bound and len(set(_layouts(info.data).values())) > 1:
            raise ValueError("actors can switch roles only if both have the same parallel layout")
        return bound

    @field_validator("detach", "replace")
    @classmethod
    def _needs_a_cluster(cls, is_set: bool, info: ValidationInfo) -> bool:
        if is_set and not info.data.get("address"):
            raise ValueError("it needs --address")
        return is_set

    @field_validator(
        *(f"{end}_{of}" for end in ("min", "max") for of in ("prefill", "decode", "actors"))
    )
    @classmethod
    def _allows_the_initial_actors(cls, bound: int | None, info: ValidationInfo) -> int | None:
        end, of = str(info.field_name).split("_")
        roles = ("prefill", "decode") if of == "actors" else (of,)
        count = sum(info.data.get(role, 0) for role in roles)
        if bound and count and (bound > count if end == "min" else bound < count):
            flags = " and ".join(f"--{role}" for role in roles)
            raise ValueError(f"it must allow the {count} of {flags}")
        return bound


def _layouts(settings: Mapping[str, Any]) -> dict[RoleName, ParallelConfig]:
    """A setting that failed its own check is missing, and counts as its default."""
    decode = {name: settings.get(name, value) for name, value in ParallelConfig().settings.items()}
    own = {name: settings.get(f"prefill_{name}") for name in decode if settings.get("prefill")}
    prefill = decode | {name: value for name, value in own.items() if value is not None}
    return {
        "prefill": ParallelConfig.of(*prefill.values()),
        "decode": ParallelConfig.of(*decode.values()),
    }
