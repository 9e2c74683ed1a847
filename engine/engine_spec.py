"""An `EngineSpec` is a config checked against its model, with every default filled in."""

import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, fields, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

from tandem.core.config import DeviceName, EngineConfig, ServeConfig
from tandem.core.default_roles import with_actors_for_groups, with_default_roles
from tandem.core.errors import TandemError, short_repr
from tandem.core.fingerprint import WeightDigests
from tandem.core.generation_config import GenerationConfig
from tandem.core.hub import (
    Location,
    fetch_weights,
    find_adapter,
    find_folder,
    find_tokenizer,
    is_folder,
)
from tandem.core.lora_settings import DEFAULT_MAX_RANK
from tandem.core.model_files import ModelFiles, read_config, unknown_keys
from tandem.core.parallel import ParallelConfig
from tandem.core.pictures import MAX_PATCHES
from tandem.core.weight_files import HEAD_FOLDER
from tandem.engine.batch_limits import BatchLimits, EncoderLimits
from tandem.engine.expert_tokens_file import read_expert_tokens
from tandem.engine.host_tier_size import check_size
from tandem.engine.kv_cache.block_conversion import KVLayouts
from tandem.engine.kv_cache.kv_layout import KVLayout
from tandem.engine.kv_cache.layer_placement import place_layers
from tandem.engine.launch_adapters import (
    LaunchAdapters,
    blaming_adapter,
    find_base,
    resolve_adapters,
)
from tandem.engine.memory import fit_gpu_memory_utilization
from tandem.models.architecture import Architecture
from tandem.models.assistant_spec import AssistantSpec
from tandem.models.expert_placement import ExpertTokens
from tandem.models.loader.assistant_weights import AssistantWeights
from tandem.models.loader.checkpoint import Checkpoint
from tandem.models.loader.config_compare import require_same_architecture
from tandem.models.loader.dummy_weights import DummyWeights
from tandem.models.loader.file_versions import FileVersions
from tandem.models.loader.layout_check import check_layout
from tandem.models.loader.mtp_weights import MtpWeights
from tandem.models.loader.sharding import shard_architecture
from tandem.models.loader.weight_source import WeightSource
from tandem.models.lora.adapter import Adapter, read_adapter
from tandem.models.quantization.registry import check_flag
from tandem.models.quantization.rounding import Precision
from tandem.models.registry import (
    config_notices,
    names_a_generator,
    read_architecture,
    read_assistant,
)
from tandem.models.rope import RopeConfig
from tandem.models.specs.attention import for_max_length
from tandem.models.specs.tower import TowerSpec
from tandem.ops.backend import Backend
from tandem.ops.driver import Driver
from tandem.ops.tensor import DType
from tandem.text.renderer import Renderer

_ACTIVATIONS: dict[DeviceName, DType] = {"cpu": "float32", "cuda": "bfloat16"}


@dataclass(frozen=True)
class EngineSpec:
    """Only its fields are pickled. The properties are looked up, and downloaded if need be, on the
    machine that asks for them."""

    config: EngineConfig
    device: DeviceName
    location: Location
    tokenizer: Location | None  # if it is not the model's own
    architecture: Architecture
    limits: BatchLimits
    chat_template: str | None  # the text, in place of the model's own
    generation: GenerationConfig
    # The ranks that divide this host's memory for their default host tiers. With 0 there is none.
    host_ranks: int = field(default=0, kw_only=True)
    assistant: AssistantSpec | None = field(default=None, kw_only=True)  # if --mtp-weights is one
    # From which redundant experts are placed.
    expert_tokens: ExpertTokens = field(default_factory=dict, kw_only=True, compare=False)
    adapters: LaunchAdapters = field(default_factory=LaunchAdapters, kw_only=True)

    def __getstate__(self) -> dict[str, Any]:
        return {each.name: getattr(self, each.name) for each in fields(self)}

    @property
    def source(self) -> str:
        return self.location.source

    @cached_property
    def backend(self) -> Backend:
        return Backend.choose(self.device, self.config.tensor_library)

    @cached_property
    def folder(self) -> Path:
        at, config = self.location, self.config
        has_adapter = bool((own := self.adapters.of_model) and own.source == at.source)
        where = (at.source, at.commit, config.download_dir)
        folder = at.fetched_here or find_folder(*where, may_be_adapter=has_adapter)
        found = read_architecture(folder, config.hf_overrides)
        require_same_architecture(found, self.architecture, folder / "config.json")
        return folder

    @cached_property
    def tokenizer_folder(self) -> Path:
        if (at := self.tokenizer) is None:
            return self.folder
        return at.fetched_here or find_tokenizer(at.source, at.commit, self.config.download_dir)

    @cached_property
    def weights(self) -> WeightSource:
        if self.config.load_format == "dummy":
            return DummyWeights(self.architecture.weight_shapes(), self.architecture.quantization)
        fetch_weights(self.source, self.folder, self.config.load_format)
        own = read_architecture(self.folder, self.config.hf_overrides)  # a wake-up's may skip more
        shapes, load_format = own.weight_shapes(), self.config.load_format
        is_generator = names_a_generator(read_config(self.folder, self.config.hf_overrides))
        return Checkpoint(
            self.folder,
            shapes,
            load_format,
            own.skipped_layers,
            is_generator,
            own.quantization,
            own.stored,
        )

    @cached_property
    def head(self) -> MtpWeights | AssistantWeights | None:
        if self.config.speculative != "mtp":
            return None
        if self.config.mtp_weights and self.assistant:
            return AssistantWeights.open(self.config.mtp_weights, self.assistant)
        if self.config.mtp_weights:
            return MtpWeights.open(self.config.mtp_weights, self.architecture)
        if isinstance(self.weights, DummyWeights):
            return MtpWeights.dummy(self.architecture)
        fetch_weights(self.source, self.folder, below=HEAD_FOLDER)
        return MtpWeights.open(self.folder, self.architecture, self.config.load_format)

    @property
    def weight_sources(self) -> list[WeightSource]:
        return [self.weights, *([self.head.source] if self.head else [])]

    def digests(self) -> WeightDigests:
        head = self.head.source.digest() if self.head else "none"
        return WeightDigests(self.weights.digest(), head)

    def file_versions(self) -> FileVersions:
        places = (self.folder, self.folder / HEAD_FOLDER, self.config.mtp_weights)
        return FileVersions.of(self.config.load_format, filter(None, places))

    @cached_property
    def opened_files(self) -> FileVersions:
        """As they were before any values were read."""
        _ = self.weight_sources
        return self.file_versions()

    @property
    def max_lora_rank(self) -> int:
        return self.config.max_lora_rank or DEFAULT_MAX_RANK

    def read_adapter(self, name: str, at: Location) -> Adapter:
        with blaming_adapter(name):
            folder = find_adapter(at.source, at.commit, self.config.download_dir)
            return read_adapter(folder, self.architecture, self.max_lora_rank)

    def kv_layout(self, activations: DType, ranks: int = 1) -> KVLayout:
        """The layout of one rank's blocks, in an engine of `ranks` ranks."""
        return _kv_layout(self.config, self.architecture, self.assistant, activations, ranks)

    @property
    def kv_layouts(self) -> KVLayouts:
        """Those of this actor and of any peer."""
        return _kv_layouts(self.config, self.architecture, self.assistant, self.device)

    def renderer(self) -> Renderer:
        config, folder = self.config, self.folder
        settings, parser = read_config(folder, config.hf_overrides), config.reasoning_parser
        files = ModelFiles(folder, settings, self.tokenizer_folder, self.generation, parser)
        vocab_size = self.architecture.config.vocab_size
        return Renderer(files, vocab_size, self.limits.max_length, self.chat_template)

    def fetch_and_build(self) -> None:
        """Fetches the weights and builds the kernels on this machine, after the quick checks."""
        self.backend.check_compilers()
        _ = self.tokenizer_folder, self.head, self.opened_files
        self.backend.build()


def prepare_spec(config: EngineConfig, check: Callable[[EngineSpec], object] = id) -> EngineSpec:
    """Resolves a spec for this machine, and gets its weights and kernels.

    It finds every error that it can without a tensor library, so that a command fails before any
    cluster starts. `check` is the caller's own, before the weights are fetched.
    """
    backend = Backend.choose(config.device, config.tensor_library)
    if backend.notice:
        print(backend.notice, file=sys.stderr, flush=True)
    notice = ""
    if backend.device == "cuda" and isinstance(config, ServeConfig):
        config, notice = with_default_roles(config, len(Driver().gpus()))
    spec = resolve_spec(config, backend.device)
    check(spec)
    for name, at in spec.adapters.locations.items():
        spec.read_adapter(name, at)
    config = spec.config
    if gib := config.kv_offloading_size:
        actors = config.most_actors if isinstance(config, ServeConfig) else 1
        tiers = actors * min(layout.data for layout in _layouts(config).values())
        check_size(gib, backend.device, config.tensor_parallel_size, tiers)
    if backend.device == "cuda":  # before a download that would be in vain
        share = {"gpu_memory_utilization": fit_gpu_memory_utilization(spec.architecture, config)}
        spec = replace(spec, config=spec.config.model_copy(update=share))
    if notice:  # only now, so that a failed check is the only message
        print(notice, file=sys.stderr, flush=True)
    spec.fetch_and_build()
    return spec


def resolve_spec(config: EngineConfig, device: DeviceName) -> EngineSpec:
    """Needs only the model's small files: no weights, and no GPU on this machine."""
    template = config.read_chat_template()
    paths = {name: getattr(config, name) for name in ("mtp_weights", "download_dir")}
    config = config.model_copy(update={name: p.absolute() for name, p in paths.items() if p})
    location, folder, own_adapter = find_base(config)
    config, adapters = resolve_adapters(config, own_adapter)
    architecture = read_architecture(folder, config.hf_overrides)
    architecture.check(device)
    if isinstance(config, ServeConfig) and not architecture.experts:
        config = _without_attention_groups(config)
    check_flag(config.quantization, architecture.quantization)
    precision = architecture.precision(config.quantization)
    for prefix, parallel in _layouts(config).items():
        check_layout(architecture, device, precision, parallel, prefix)
    assistant = _find_assistant(config, architecture, device)
    _check_roles_can_exchange(config, _kv_layouts(config, architecture, assistant, device))
    limits = _batch_limits(config, architecture, assistant, device)
    mixers = for_max_length(architecture.mixers, limits.max_length)
    architecture = replace(architecture, mixers=mixers)
    generation = GenerationConfig.read(
        folder, config.generation_config, config.override_generation_config
    )
    tokenizer = _locate_tokenizer(config)
    for notice in _ignored_settings(config, folder):
        print(notice, file=sys.stderr, flush=True)
    return EngineSpec(
        config,
        device,
        location,
        tokenizer,
        architecture,
        limits,
        template,
        generation,
        assistant=assistant,
        expert_tokens=_saved_expert_tokens(config, architecture),
        adapters=adapters,
    )


def _without_attention_groups(config: ServeConfig) -> ServeConfig:
    """For a model without experts. Flags that are about experts stay, and are refused."""
    if any(layout.redundant_experts for layout in config.layouts.values()):
        return config
    config, notice = with_actors_for_groups(config)
    if notice:
        print(notice, file=sys.stderr, flush=True)
    return config


def _layouts(config: EngineConfig) -> dict[str, ParallelConfig]:
    """By the prefix of their flags."""
    prefill = {"prefill-": config.layouts["prefill"]} if isinstance(config, ServeConfig) else {}
    return {"": config.parallel} | prefill


def _saved_expert_tokens(config: EngineConfig, architecture: Architecture) -> ExpertTokens:
    if not config.expert_tokens:
        return {}
    if not any(parallel.redundant_experts for parallel in _layouts(config).values()):
        raise TandemError("--expert-tokens places redundant experts; give --num-redundant-experts")
    assert architecture.experts
    return read_expert_tokens(config.expert_tokens, architecture.experts)


def _find_assistant(
    config: EngineConfig, target: Architecture, device: DeviceName
) -> AssistantSpec | None:
    if not (path := config.mtp_weights):
        return None
    try:
        if assistant := read_assistant(path, target):
            assistant.decoder.check(device)
            for prefix, parallel in _layouts(config).items():
                own = ParallelConfig(parallel.tensor)  # each attention group has a whole assistant
                check_layout(assistant.decoder, device, Precision(), own, prefix)
    except TandemError as error:
        raise TandemError(f"--mtp-weights {path}: {error}") from None
    return assistant


def _locate_tokenizer(config: EngineConfig) -> Location | None:
    if not (config.tokenizer or config.tokenizer_revision):
        return None
    name, revision = config.tokenizer or config.model, config.tokenizer_revision or config.revision
    return Location.of(name, find_tokenizer(name, revision, config.download_dir))


def _ignored_settings(config: EngineConfig, folder: Path) -> Iterator[str]:
    """vLLM starts with these too, so they are no errors."""
    if config.revision and is_folder(config.model):
        yield f"--revision does not apply to {config.model}, which is a folder."
    if config.tokenizer_revision and is_folder(name := config.tokenizer or config.model):
        yield f"--tokenizer-revision does not apply to {name}, which is a folder."
    for key in unknown_keys(folder, config.hf_overrides):
        yield f"--hf-overrides sets {short_repr(key)}, which config.json lacks; is that meant?"
    yield from config_notices(folder, config.hf_overrides)


def _check_roles_can_exchange(config: EngineConfig, layouts: KVLayouts) -> None:
    decode = config.tensor_parallel_size
    prefill = getattr(config, "prefill_tensor_parallel_size", None) or decode
    if obstacle := layouts.find_obstacle(prefill, decode):
        raise TandemError(
            f"--prefill-tensor-parallel-size is {prefill} and --tensor-parallel-size is {decode}, "
            f"but {obstacle}"
        )


def _kv_layouts(
    config: EngineConfig,
    architecture: Architecture,
    assistant: AssistantSpec | None,
    device: DeviceName,
) -> KVLayouts:
    layout_of = partial(_kv_layout, config, architecture, assistant, _ACTIVATIONS[device])
    mixers = dict.fromkeys(architecture.mixers)
    heads = {mixer.cache_spec().heads for mixer in mixers}
    most = architecture.config.num_attention_heads if len(heads) > 1 else 1
    sizes = [
        size
        for size in range(1, most + 1)
        if not any(count % size for m in mixers for count in m.divided_counts(size).values())
    ]
    return KVLayouts({size: layout_of(size) for size in sizes})


def _kv_layout(
    config: EngineConfig,
    architecture: Architecture,
    assistant: AssistantSpec | None,
    activations: DType,
    ranks: int,
) -> KVLayout:
    own = shard_architecture(architecture, ranks)
    has_head = config.speculative == "mtp" and not assistant
    element, width = config.kv_cache_dtype, config.max_drafts + 1
    return place_layers(
        own, config.block_size, activations, has_head, element, width, bool(assistant)
    )


def _batch_limits(
    config: EngineConfig,
    architecture: Architecture,
    assistant: AssistantSpec | None,
    device: DeviceName,
) -> BatchLimits:
    on_gpu, ranks = device == "cuda", config.tensor_parallel_size
    layout = _kv_layout(config, architecture, assistant, _ACTIVATIONS[device], ranks)
    limits = BatchLimits(
        max_rows=config.max_num_seqs or (256 if on_gpu else 64),
        max_length=max_length(config.max_model_len, architecture),
        token_budget=config.max_num_batched_tokens or (8192 if on_gpu else 256),
        block_size=config.block_size,
        width=config.max_drafts + 1,
        groups=layout.groups,
        state_blocks=layout.state_blocks,
        adapter_slots=config.max_loras * config.enable_lora,
    )
    if architecture.tower:
        return replace(limits, encoder=_encoder_limits(architecture.tower, limits, config))
    return limits


def _encoder_limits(tower: TowerSpec, limits: BatchLimits, config: EngineConfig) -> EncoderLimits:
    """Room for a step full of images, or for the largest picture, which may have two frames."""
    per_token = tower.patches_per_token
    largest = min(tower.max_picture_patches, 2 * per_token * limits.max_length)
    patches = max(largest, min(per_token * limits.token_budget, MAX_PATCHES))
    unsplit = min(largest // per_token, limits.max_length) if tower.is_bidirectional else 0
    cache_tokens = max(config.encoder_cache_tokens, patches // per_token)
    return EncoderLimits(patches, cache_tokens, per_token, unsplit)


def max_length(wanted: int | None, architecture: Architecture) -> int:
    """--max-model-len if it is given and the model allows it, or else the model's default."""
    model = architecture.config
    if wanted and wanted > (limit := model_positions(architecture)):
        raise TandemError(
            f"--max-model-len is {wanted:,} but the model has {limit:,} positions; lower it, or "
            "scale RoPE with --hf-overrides, and if the limit stays, raise max_position_embeddings "
            "there too"
        )
    return wanted or RopeConfig.of(model).default_length(model.max_position_embeddings)


def model_positions(architecture: Architecture) -> int:
    """The highest --max-model-len."""
    model = architecture.config
    return RopeConfig.of(model).max_length(model.max_position_embeddings)
