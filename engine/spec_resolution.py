"""Makes an `EngineSpec` of a config: it finds the files, checks the flags and fills defaults."""

import os
import sys
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path

from tandem.core.config import DeviceName, EngineConfig, ServeConfig
from tandem.core.default_roles import with_actors_for_groups, with_default_roles
from tandem.core.errors import TandemError, short_repr
from tandem.core.generation_config import GenerationConfig
from tandem.core.hub import (
    Location,
    find_head,
    find_tokenizer,
    is_folder,
)
from tandem.core.model_files import unknown_keys
from tandem.core.parallel import ParallelConfig
from tandem.core.pictures import MAX_PATCHES
from tandem.engine.batch_limits import BatchLimits, EncoderLimits, GroupShape
from tandem.engine.engine_spec import (
    ACTIVATIONS,
    DraftModel,
    EngineSpec,
    kv_layout_for,
    kv_layouts_for,
)
from tandem.engine.expert_tokens_file import read_expert_tokens
from tandem.engine.host_tier_size import check_size
from tandem.engine.kv_cache.block_conversion import KVLayouts
from tandem.engine.launch_adapters import (
    find_base,
    resolve_adapters,
)
from tandem.engine.memory import fit_gpu_memory_utilization
from tandem.models.architecture import Architecture
from tandem.models.expert_placement import ExpertTokens
from tandem.models.loader.layout_check import check_layout
from tandem.models.quantization.registry import check_flag
from tandem.models.quantization.rounding import Precision
from tandem.models.registry import (
    config_notices,
    read_architecture,
    read_assistant,
    read_eagle3,
)
from tandem.models.rope import RopeConfig
from tandem.models.specs.attention import for_max_length
from tandem.models.specs.tower import TowerSpec
from tandem.ops.backend import Backend
from tandem.ops.driver import Driver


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
    if config.speculative == "eagle3" and not os.path.exists(config.mtp_weights or ""):
        del paths["mtp_weights"]  # it may be a name on Hugging Face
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
    draft_model, eagle3_location = _find_draft_model(config, architecture, device)
    _check_roles_can_exchange(config, kv_layouts_for(config, architecture, draft_model, device))
    limits = _batch_limits(config, architecture, draft_model, device)
    mixers = for_max_length(architecture.mixers, limits.max_length)
    architecture = replace(architecture, mixers=mixers)
    generation = GenerationConfig.read(
        folder, config.generation_config, config.override_generation_config
    )
    tokenizer = _locate_tokenizer(config)
    notices = [*_ignored_settings(config, folder)]
    if eagle3_location and len(limits.groups) > _own_groups(config, architecture, device):
        notices.append(
            "The EAGLE-3 head's KV heads are not the model's, so its cache takes blocks of its "
            "own, and the pool may hold only half as many tokens, or fewer."
        )
    for notice in notices:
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
        draft_model=draft_model,
        eagle3_location=eagle3_location,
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


def _find_draft_model(
    config: EngineConfig, target: Architecture, device: DeviceName
) -> tuple[DraftModel | None, Location | None]:
    """With an EAGLE-3 head's location."""
    path, location = config.mtp_weights, None
    if not path:
        if config.speculative == "eagle3":
            raise TandemError(
                "--speculative eagle3 needs --mtp-weights, with the folder or the Hugging Face "
                "name of a head that was trained for this model"
            )
        return None, None
    try:
        draft: DraftModel | None
        if config.speculative == "eagle3":
            folder = find_head(str(path), None, config.download_dir)
            draft, location = read_eagle3(folder, target), Location.of(str(path), folder)
        else:
            draft = read_assistant(path, target)
        if draft:
            draft.decoder.check(device)
            for prefix, parallel in _layouts(config).items():
                own = ParallelConfig(parallel.tensor)  # each attention group has a whole one
                check_layout(draft.decoder, device, Precision(), own, prefix)
    except TandemError as error:
        raise TandemError(f"--mtp-weights {path}: {error}") from None
    return draft, location


def _own_groups(config: EngineConfig, architecture: Architecture, device: DeviceName) -> int:
    """The model's cache groups, without a draft model's."""
    ranks = config.tensor_parallel_size
    return len(kv_layout_for(config, architecture, None, ACTIVATIONS[device], ranks).groups)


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


def _default_token_budget(
    architecture: Architecture, groups: tuple[GroupShape, ...], device: DeviceName
) -> int:
    """At 8,192 tokens, a narrow model's matmuls have too few tiles to hide their start and end. But
    the encoder cache, and the blocks that a request holds for a window, grow with the step."""
    if device != "cuda":
        return 256
    if architecture.tower or any(group.window for group in groups):
        return 8192
    return 16384 if architecture.config.hidden_size <= 1024 else 8192


def _batch_limits(
    config: EngineConfig,
    architecture: Architecture,
    draft_model: DraftModel | None,
    device: DeviceName,
) -> BatchLimits:
    on_gpu, ranks = device == "cuda", config.tensor_parallel_size
    layout = kv_layout_for(config, architecture, draft_model, ACTIVATIONS[device], ranks)
    limits = BatchLimits(
        max_rows=config.max_num_seqs or (256 if on_gpu else 64),
        max_length=max_length(config.max_model_len, architecture),
        token_budget=config.max_num_batched_tokens
        or _default_token_budget(architecture, layout.groups, device),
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
