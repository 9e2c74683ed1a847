"""From a config to an engine.

`sketch` needs only the model's small files. `prepare` also finds every other fault that it can
without a tensor library, so that a command line fails before any cluster starts. `load_engine` then
runs wherever the model is to live.
"""

import hashlib
import os
import sys
from collections.abc import Callable
from dataclasses import dataclass, fields, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from tandem.core.config import DeviceName, EngineConfig
from tandem.core.errors import TandemError
from tandem.core.files import read_text
from tandem.core.fingerprint import Fingerprint
from tandem.core.hub import fetch_weights, find_folder
from tandem.core.pictures import MAX_PATCHES
from tandem.core.progress import Progress, ProgressBar
from tandem.core.weight_files import HEAD_FOLDER
from tandem.engine.batch_limits import BatchLimits, EncoderLimits
from tandem.engine.distributed.leader import Alone, Leader, LeadingRunner, Ranks
from tandem.engine.distributed.local_followers import start_followers
from tandem.engine.engine import Engine
from tandem.engine.grammar_manager import Guides
from tandem.engine.kv_cache.kv_layout import KVLayout
from tandem.engine.kv_cache.kv_pool import KVPool
from tandem.engine.memory import Footprint, fit_to_cards, pool_blocks, weight_bytes
from tandem.engine.runner.batch_invariance import check_invariance
from tandem.engine.runner.encoder import Encoder
from tandem.engine.runner.input_batch import allocate_batch
from tandem.engine.runner.model_runner import Runner
from tandem.engine.scheduler.scheduler import Scheduler
from tandem.engine.spec_decode.draft_length import DraftLength
from tandem.engine.spec_decode.mtp_proposer import MtpProposer
from tandem.engine.spec_decode.proposer import NgramProposer, Proposer
from tandem.models.architecture import Architecture
from tandem.models.decoder import Decoder
from tandem.models.layers.layer_loader import Loader, Precision
from tandem.models.loader.checkpoint import Checkpoint, DummyWeights
from tandem.models.loader.config_compare import require_alike
from tandem.models.loader.load_queue import LoadQueue
from tandem.models.loader.mtp_weights import MtpWeights, head_shapes
from tandem.models.loader.sharding import Sliced, check_size, narrowed
from tandem.models.loader.weight_source import WeightSource
from tandem.models.mtp import MtpHead
from tandem.models.registry import read_architecture
from tandem.models.rope import RopeConfig
from tandem.models.vision.tower import TowerDesign
from tandem.ops.backend import Backend
from tandem.ops.device import Device
from tandem.ops.tensor import DType
from tandem.text.renderer import Prompter

Report = Callable[[Progress], object]


@dataclass(frozen=True)
class Blueprint:
    """A config with its defaults settled. Only its fields travel: the properties are looked up,
    and downloaded if need be, on the machine that asks for them."""

    config: EngineConfig
    device: DeviceName
    source: str  # a Hugging Face name, or a folder that does not depend on the working directory
    fetched: tuple[Path, ...]  # a hub model's small files; who has them need not ask the hub again
    architecture: Architecture
    limits: BatchLimits
    chat_template: str | None  # the text, in place of the model's own

    def __getstate__(self) -> dict[str, Any]:
        return {field.name: getattr(self, field.name) for field in fields(self)}

    @cached_property
    def backend(self) -> Backend:
        return Backend.choose(self.device, self.config.tensor_library)

    @cached_property
    def folder(self) -> Path:
        is_here = self.fetched and all(map(os.path.exists, self.fetched))
        folder = self.fetched[0].parent if is_here else find_folder(self.source)
        require_alike(read_architecture(folder), self.architecture, folder / "config.json")
        return folder

    @cached_property
    def weights(self) -> WeightSource:
        if self.config.load_format == "dummy":
            return DummyWeights(self.architecture.weight_shapes())
        fetch_weights(self.source, self.folder, self.config.load_format)
        return Checkpoint(self.folder, self.architecture.weight_shapes(), self.config.load_format)

    @cached_property
    def head(self) -> MtpWeights | None:
        if self.config.speculative != "mtp":
            return None
        if self.config.mtp_weights:
            return MtpWeights.open(self.config.mtp_weights, self.architecture)
        if isinstance(self.weights, DummyWeights):
            return MtpWeights.dummy(self.architecture)
        fetch_weights(self.source, self.folder, below=HEAD_FOLDER)
        return MtpWeights.open(self.folder, self.architecture, self.config.load_format)

    def kv_layout(self, activations: DType, ranks: int = 1) -> KVLayout:
        """Of one among so many ranks."""
        own, is_int8 = narrowed(self.architecture, ranks), self.config.kv_cache_dtype == "int8"
        return KVLayout.of(own, self.limits.block_size, activations, bool(self.head), is_int8)

    def prompter(self) -> Prompter:
        vocab_size, template = self.architecture.config.vocab_size, self.chat_template
        return Prompter(self.folder, vocab_size, self.limits.max_length, template)

    def provide(self) -> None:
        """Gets this machine the weights and the kernels. What may take long comes last."""
        self.backend.check_compilers()
        _ = self.head, self.weights
        self.backend.build()


def sketch(config: EngineConfig, device: DeviceName) -> Blueprint:
    template = read_text(config.chat_template) if config.chat_template else None
    folder = find_folder(config.model)
    architecture = read_architecture(folder)
    architecture.check(device)
    for field in ("tensor_parallel_size", "prefill_tensor_parallel_size"):
        size, flag = getattr(config, field, None) or 1, f"--{field.replace('_', '-')}"
        check_size(architecture, device, bool(config.quantization), size, flag)
    on_gpu = device == "cuda"
    limits = BatchLimits(
        max_rows=config.max_num_seqs or (256 if on_gpu else 64),
        max_length=max_length(config.max_model_len, architecture),
        token_budget=config.max_num_batched_tokens or (8192 if on_gpu else 256),
        block_size=config.block_size,
        width=config.max_drafts + 1,
    )
    if architecture.tower:
        limits = replace(limits, encoder=_encoder_limits(architecture.tower, limits, config))
    if config.mtp_weights:
        config = config.model_copy(update={"mtp_weights": config.mtp_weights.absolute()})
    source = str(folder) if os.path.isdir(config.model) else config.model
    files = [] if Path(source).expanduser().is_dir() else folder.iterdir()
    fetched = tuple(path for path in files if path.suffix in (".json", ".jinja", ".model"))
    return Blueprint(config, device, source, fetched, architecture, limits, template)


def _encoder_limits(tower: TowerDesign, limits: BatchLimits, config: EngineConfig) -> EncoderLimits:
    """For a step full of images, or for the largest picture, which may have two frames."""
    each = tower.patches_per_token
    largest = min(tower.largest, 2 * each * limits.max_length)
    patches = max(largest, min(each * limits.token_budget, MAX_PATCHES))
    return EncoderLimits(patches, max(config.encoder_cache_tokens, patches // each), each)


def prepare(config: EngineConfig) -> Blueprint:
    backend = Backend.choose(config.device, config.tensor_library)
    if backend.notice:
        print(backend.notice, file=sys.stderr, flush=True)
    blueprint = sketch(config, backend.device)
    if backend.device == "cuda":  # before a download that would be in vain
        share = {"gpu_memory_utilization": fit_to_cards(blueprint.architecture, config)}
        blueprint = replace(blueprint, config=blueprint.config.model_copy(update=share))
    blueprint.provide()
    return blueprint


def load_engine(
    blueprint: Blueprint,
    sharers: int = 1,
    leader: Leader | None = None,
    report: Report | None = None,
) -> Engine:
    """`sharers` is the number of ranks, this one included, on the same card or cores. Without a
    `leader`, any other ranks of this engine become child processes. Without a `report`, the
    progress shows on stderr."""
    config, limits, head = blueprint.config, blueprint.limits, blueprint.head
    with ProgressBar() as bar:
        if config.tensor_parallel_size == 1:
            runner, pool = load_rank(blueprint, sharers, Alone(), report=report or bar.show)
        else:
            runner, pool = _load_with_followers(blueprint, sharers, leader, report or bar.show)
    device = pool.device
    layout = blueprint.kv_layout(device.activations)  # the whole model's, whatever the ranks
    fingerprint = Fingerprint(
        block_size=layout.block_size,
        mtp_head=head.source.digest() if head else "none",
        kv_dtype=layout.cache_dtype,
        kv_shape=f"{layout.layers}x{layout.heads}x{layout.head_dim}",
        model_config=hashlib.sha256(repr(blueprint.architecture).encode()).hexdigest()[:16],
        weights=blueprint.weights.digest(),
        kernels=device.build_key,
        quantization=config.quantization or "none",
    )
    draft_length = None
    if config.speculative and config.adaptive_speculation:
        cost = head.draft_cost(blueprint.architecture) if head else 0
        draft_length = DraftLength(config.max_drafts, cost, device.ridge_tokens)
    scheduler = Scheduler(limits, pool.num_blocks, config.kv_cache_ratio, draft_length)
    guides = Guides(lambda: blueprint.prompter().vocabulary)
    ranks = config.tensor_parallel_size
    return Engine(scheduler, runner, pool, fingerprint, device.asynchronous, guides, ranks)


def load_rank(
    blueprint: Blueprint, sharers: int, ranks: Ranks, ordinal: int = 0, report: Report = id
) -> tuple[Runner, KVPool]:
    """On a GPU, `ordinal` picks among the visible cards."""
    config, limits, size = blueprint.config, blueprint.limits, ranks.shard.size
    blueprint.provide()  # before the card is locked
    threads = config.num_threads or _default_threads(sharers, size)
    device = blueprint.backend.open(threads, config.deterministic, ordinal)
    ranks.join(device)
    layout = blueprint.kv_layout(device.activations, size)
    with device.exclusive():
        free_before, _ = device.memory()
        if device.card:
            footprint = Footprint(blueprint.architecture, config, size)
            footprint.require_room(device.card, free_before, sharers)
        runner = _load_runner(blueprint, device, ranks, report)
        ranks.least(0)  # a rank that fails to load must not leave the others in a collective
        if device.asynchronous:  # the CPU's kernels take no memory of their own
            runner.warm_up(KVPool(device, layout, 1))
        blocks = ranks.least(pool_blocks(config, limits, device, layout, free_before, sharers))
        runner.record_graphs(pool := KVPool(device, layout, blocks))
    ranks.least(0)  # all are ready
    return runner, pool


def _load_with_followers(
    blueprint: Blueprint, sharers: int, leader: Leader | None, report: Report
) -> tuple[Runner, KVPool]:
    if leader is None:
        size = blueprint.config.tensor_parallel_size
        leader = start_followers(size, blueprint.device)
        sharers *= size if blueprint.device == "cpu" else 1
    try:
        leader.invite(blueprint, sharers)
        return load_rank(blueprint, sharers, leader, report=report)
    except BaseException:
        leader.close()
        raise


def _load_runner(blueprint: Blueprint, device: Device, ranks: Ranks, report: Report) -> Runner:
    limits, whole, shard = blueprint.limits, blueprint.architecture, ranks.shard
    own, bound = narrowed(whole, shard.size), allocate_batch(device, limits)
    weights = Sliced(blueprint.weights, shard, whole.weight_shapes(), own.weight_shapes())
    precision = Precision.of(blueprint.config.quantization, bool(whole.experts))
    total = weight_bytes(whole, None, shard.size)
    with LoadQueue(device, lambda done: report(Progress(min(done, total), total))) as queue:
        load = Loader(device, weights, queue, precision)
        model = Decoder(load, own, limits.max_tokens, limits.max_rows * limits.width)
        proposer: Proposer | None = None
        if head := blueprint.head:
            source = Sliced(head.source, shard, head_shapes(whole), head_shapes(own))
            layer = MtpHead(load, model, replace(head, source=source))
            proposer = MtpProposer(device, layer, bound)
        elif blueprint.config.speculative == "ngram":
            proposer = NgramProposer(device.kernels)
        encoder = None
        if whole.tower:  # each rank runs all of it
            tower = whole.tower.load(load, limits.encoder.patches)
            encoder = Encoder(device, tower, limits, whole.config.hidden_size)
    report(Progress(total, total))
    if device.asynchronous and blueprint.config.deterministic:
        check_invariance(load, model.lm_head, limits)
    parts = (device, model, bound, proposer, encoder)
    return LeadingRunner(ranks, *parts) if isinstance(ranks, Leader) else Runner(*parts)


def max_length(wanted: int | None, architecture: Architecture) -> int:
    model = architecture.config
    limit = RopeConfig.of(model).max_length(model.max_position_embeddings)
    if wanted and wanted > limit:
        raise TandemError(f"--max-model-len is {wanted:,} but the model has {limit:,} positions")
    return wanted or limit


def _default_threads(sharers: int, ranks: int) -> int:
    """A fair share, but two at least: one actor is often idle while the other works. An actor's
    ranks all work at once."""
    cores = len(os.sched_getaffinity(0))
    return min(max(cores // sharers, 2), max(cores // ranks, 1), 32)
