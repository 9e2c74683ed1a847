"""From a config to an engine, in two halves.

`prepare` finds every fault that it can without a tensor library, so that a command line fails
before any cluster starts. `load_engine` then runs wherever the model is to live.
"""

import hashlib
import os
from dataclasses import dataclass
from pathlib import Path

from tandem.core.config import EngineConfig
from tandem.core.errors import TandemError
from tandem.core.files import read_text
from tandem.core.fingerprint import Fingerprint
from tandem.core.hub import fetch_weights, find_folder
from tandem.engine.batch_limits import BatchLimits
from tandem.engine.draft_length import DraftLength
from tandem.engine.engine import Engine
from tandem.engine.guides import Guides
from tandem.engine.input_batch import allocate_batch
from tandem.engine.invariance import check_invariance
from tandem.engine.kv_pool import KVLayout, KVPool
from tandem.engine.mtp_proposer import MtpProposer
from tandem.engine.proposer import NgramProposer, Proposer
from tandem.engine.runner import Runner
from tandem.engine.scheduler import Scheduler
from tandem.models.architecture import Architecture
from tandem.models.checkpoint import Checkpoint, DummyWeights, WeightSource
from tandem.models.decoder import Decoder
from tandem.models.mtp import MtpHead
from tandem.models.mtp_weights import MtpWeights
from tandem.models.registry import read_architecture
from tandem.models.rope import RopeConfig
from tandem.ops.backend import Backend
from tandem.ops.device import Device
from tandem.text.prompter import Prompter

_MIB = 1 << 20
_GPU_UNMEASURED = 1024 * _MIB  # the CUDA context, made before we measure, and the graphs, after
_CPU_POOL = 384 * _MIB  # other programs need memory too, and a CPU runs few requests at once


@dataclass(frozen=True)
class Blueprint:
    """A config with its defaults settled and its model found."""

    config: EngineConfig
    backend: Backend
    folder: Path
    architecture: Architecture
    weights: WeightSource
    limits: BatchLimits
    head: MtpWeights | None
    chat_template: str | None  # the text, in place of the model's own

    def prompter(self) -> Prompter:
        vocab_size, template = self.architecture.config.vocab_size, self.chat_template
        return Prompter(self.folder, vocab_size, self.limits.max_length, template)


def prepare(config: EngineConfig) -> Blueprint:
    backend = Backend.choose(config.device, config.tensor_library)
    template = read_text(config.chat_template) if config.chat_template else None
    folder = find_folder(config.model)
    architecture = read_architecture(folder)
    architecture.check(backend.device)
    on_gpu = backend.device == "cuda"
    limits = BatchLimits(
        max_rows=config.max_num_seqs or (256 if on_gpu else 64),
        max_length=max_length(config.max_model_len, architecture),
        token_budget=config.max_num_batched_tokens or (8192 if on_gpu else 256),
        block_size=config.block_size,
        width=config.max_drafts + 1,
    )
    head = None
    if config.mtp_weights:  # before a download, which may take long
        head = MtpWeights.open(config.mtp_weights.absolute(), architecture)
    weights: WeightSource = DummyWeights(architecture.weight_shapes())
    if config.load_format != "dummy":
        fetch_weights(config.model, folder)
        weights = Checkpoint(folder, architecture.weight_shapes())
    if config.speculative == "mtp" and head is None:
        is_dummy = config.load_format == "dummy"
        head = MtpWeights.dummy(architecture) if is_dummy else MtpWeights.open(folder, architecture)
    backend.build()
    return Blueprint(config, backend, folder, architecture, weights, limits, head, template)


def load_engine(blueprint: Blueprint, sharers: int = 1) -> Engine:
    """`sharers` is the number of engines, this one included, on the same card or cores."""
    config, limits, model = blueprint.config, blueprint.limits, blueprint.architecture.config
    threads = config.num_threads or _default_threads(sharers)
    device = blueprint.backend.open(threads, config.deterministic)
    head = blueprint.head
    layout = KVLayout(
        model.num_hidden_layers + bool(head),
        model.kv_heads,
        limits.block_size,
        model.head_size,
        device.activations,
        state_size=model.hidden_size if head else 0,
    )
    with device.exclusive():
        free_before, _ = device.memory()
        runner = _load_runner(blueprint, device)
        if device.asynchronous:  # the CPU's kernels take no memory of their own
            runner.warm_up(KVPool(device, layout, 1))
            if config.deterministic:
                check_invariance(device, runner.model, limits)
        pool = KVPool(device, layout, _pool_blocks(blueprint, device, layout, free_before, sharers))
        runner.record_graphs(pool)
    fingerprint = Fingerprint(
        block_size=layout.block_size,
        mtp_head=head.source.digest(device.library) if head else "none",
        kv_dtype=layout.dtype,
        kv_shape=f"{layout.layers}x{layout.heads}x{layout.head_dim}",
        model_config=hashlib.sha256(repr(blueprint.architecture).encode()).hexdigest()[:16],
        weights=blueprint.weights.digest(device.library),
        kernels=device.build_key,
    )
    draft_length = None
    if config.speculative and config.adaptive_speculation:
        cost = head.draft_cost(blueprint.architecture) if head else 0
        draft_length = DraftLength(config.max_drafts, cost, device.ridge_tokens)
    scheduler = Scheduler(limits, pool.num_blocks, config.kv_cache_ratio, draft_length)
    guides = Guides(lambda: blueprint.prompter().vocabulary)
    return Engine(scheduler, runner, pool, fingerprint, device.asynchronous, guides)


def _load_runner(blueprint: Blueprint, device: Device) -> Runner:
    limits = blueprint.limits
    bound = allocate_batch(device, limits)
    model = Decoder(device, blueprint.architecture, blueprint.weights, limits.max_tokens)
    proposer: Proposer | None = None
    if blueprint.head:
        proposer = MtpProposer(device, MtpHead(device, model, blueprint.head), bound)
    elif blueprint.config.speculative == "ngram":
        proposer = NgramProposer(device.kernels)
    return Runner(device, model, bound, proposer)


def max_length(wanted: int | None, architecture: Architecture) -> int:
    model = architecture.config
    limit = RopeConfig.of(model).max_length(model.max_position_embeddings)
    if wanted and wanted > limit:
        raise TandemError(f"--max-model-len is {wanted:,} but the model has {limit:,} positions")
    return wanted or limit


def _default_threads(sharers: int) -> int:
    """A fair share, but two at least: one actor is often idle while the other works."""
    cores = len(os.sched_getaffinity(0))
    return min(max(cores // sharers, 2), cores, 32)


def _pool_blocks(
    blueprint: Blueprint, device: Device, layout: KVLayout, free_before: int, sharers: int
) -> int:
    config, limits = blueprint.config, blueprint.limits
    free, total = device.memory()
    if config.num_blocks:
        if (size := config.num_blocks * layout.block_bytes) > free:
            raise TandemError(
                f"--num-blocks {config.num_blocks} takes {size // _MIB:,} MiB "
                f"but {free // _MIB:,} MiB are free"
            )
        return config.num_blocks

    one_request = limits.blocks_for(limits.max_length) * layout.block_bytes
    if device.name == "cuda":
        share = int(total * config.gpu_memory_utilization / sharers)
        room = min(share - (free_before - free), free) - _GPU_UNMEASURED
    else:
        room = min(free // 2 // sharers, max(_CPU_POOL, one_request))
    if room < layout.block_bytes:
        raise TandemError(
            f"no memory is left for KV blocks beside the model ({(free_before - free) // _MIB:,} "
            "MiB an actor); use fewer actors or raise --gpu-memory-utilization"
        )
    return room // layout.block_bytes
