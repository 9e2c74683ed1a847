"""An `EngineSpec` is a config checked against its model, with every default filled in."""

from dataclasses import dataclass, field, fields
from functools import cached_property, partial
from pathlib import Path
from typing import Any

from tandem.core.config import DeviceName, EngineConfig
from tandem.core.errors import TandemError
from tandem.core.fingerprint import WeightDigests
from tandem.core.generation_config import GenerationConfig
from tandem.core.hub import (
    Location,
    fetch_head_weights,
    fetch_weights,
    find_adapter,
    find_folder,
    find_head,
    find_tokenizer,
)
from tandem.core.lora_settings import DEFAULT_MAX_RANK
from tandem.core.model_files import ModelFiles, read_config
from tandem.core.weight_files import HEAD_FOLDER
from tandem.engine.batch_limits import BatchLimits
from tandem.engine.kv_cache.block_conversion import KVLayouts
from tandem.engine.kv_cache.kv_layout import KVLayout
from tandem.engine.kv_cache.layer_placement import place_layers
from tandem.engine.launch_adapters import (
    LaunchAdapters,
    blaming_adapter,
)
from tandem.models.architecture import Architecture
from tandem.models.assistant_spec import AssistantSpec
from tandem.models.eagle3_spec import Eagle3Spec
from tandem.models.expert_placement import ExpertTokens
from tandem.models.loader.assistant_weights import AssistantWeights
from tandem.models.loader.checkpoint import Checkpoint
from tandem.models.loader.config_compare import require_same_architecture
from tandem.models.loader.dummy_weights import DummyWeights
from tandem.models.loader.eagle3_weights import Eagle3Weights, head_files
from tandem.models.loader.file_versions import FileVersions
from tandem.models.loader.mtp_weights import MtpWeights
from tandem.models.loader.sharding import shard_architecture, shard_eagle3
from tandem.models.loader.weight_source import WeightSource
from tandem.models.lora.adapter import Adapter, read_adapter
from tandem.models.registry import (
    names_a_generator,
    read_architecture,
    read_eagle3,
)
from tandem.ops.backend import Backend
from tandem.ops.tensor import DType
from tandem.text.renderer import Renderer

ACTIVATIONS: dict[DeviceName, DType] = {"cpu": "float32", "cuda": "bfloat16"}

DraftModel = AssistantSpec | Eagle3Spec  # a head with a config.json of its own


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
    draft_model: DraftModel | None = field(default=None, kw_only=True)  # if --mtp-weights is one
    eagle3_location: Location | None = field(default=None, kw_only=True)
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
    def eagle3_folder(self) -> Path | None:
        if (at := self.eagle3_location) is None:
            return None
        return at.fetched_here or find_head(at.source, at.commit, self.config.download_dir)

    @cached_property
    def head(self) -> MtpWeights | AssistantWeights | Eagle3Weights | None:
        if isinstance(self.draft_model, Eagle3Spec):
            return self._open_eagle3(self.draft_model)
        if self.config.speculative != "mtp":
            return None
        if self.config.mtp_weights and self.draft_model:
            return AssistantWeights.open(self.config.mtp_weights, self.draft_model)
        if self.config.mtp_weights:
            return MtpWeights.open(self.config.mtp_weights, self.architecture)
        if isinstance(self.weights, DummyWeights):
            return MtpWeights.dummy(self.architecture)
        fetch_weights(self.source, self.folder, below=HEAD_FOLDER)
        return MtpWeights.open(self.folder, self.architecture, self.config.load_format)

    def _open_eagle3(self, head: Eagle3Spec) -> Eagle3Weights:
        folder, at = self.eagle3_folder, self.eagle3_location
        assert folder and at
        if read_eagle3(folder, self.architecture) != head:
            raise TandemError(f"{folder / 'config.json'} is not the one that Tandem started with")
        if self.config.load_format == "dummy" and not head_files(folder):
            return Eagle3Weights.dummy(head)
        fetch_head_weights(at.source, folder)
        return Eagle3Weights.open(folder, head)

    @property
    def weight_sources(self) -> list[WeightSource]:
        return [self.weights, *([self.head.source] if self.head else [])]

    def digests(self) -> WeightDigests:
        head = self.head.digest() if self.head else "none"
        return WeightDigests(self.weights.digest(), head)

    def file_versions(self) -> FileVersions:
        head = self.eagle3_folder or self.config.mtp_weights
        places = (self.folder, self.folder / HEAD_FOLDER, head)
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
        return kv_layout_for(self.config, self.architecture, self.draft_model, activations, ranks)

    @property
    def kv_layouts(self) -> KVLayouts:
        """Those of this actor and of any peer."""
        return kv_layouts_for(self.config, self.architecture, self.draft_model, self.device)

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


def kv_layouts_for(
    config: EngineConfig,
    architecture: Architecture,
    draft_model: DraftModel | None,
    device: DeviceName,
) -> KVLayouts:
    layout_of = partial(kv_layout_for, config, architecture, draft_model, ACTIVATIONS[device])
    eagle3 = [draft_model.attention] if isinstance(draft_model, Eagle3Spec) else []
    mixers = dict.fromkeys([*architecture.mixers, *eagle3])
    heads = {mixer.cache_spec().heads for mixer in mixers}
    most = architecture.config.num_attention_heads if len(heads) > 1 else 1
    sizes = [
        size
        for size in range(1, most + 1)
        if not any(count % size for m in mixers for count in m.divided_counts(size).values())
    ]
    return KVLayouts({size: layout_of(size) for size in sizes})


def kv_layout_for(
    config: EngineConfig,
    architecture: Architecture,
    draft_model: DraftModel | None,
    activations: DType,
    ranks: int,
) -> KVLayout:
    own = shard_architecture(architecture, ranks)
    has_head = config.speculative == "mtp" and not draft_model
    element, width = config.kv_cache_dtype, config.max_drafts + 1
    has_assistant = isinstance(draft_model, AssistantSpec)
    eagle3 = shard_eagle3(draft_model, ranks) if isinstance(draft_model, Eagle3Spec) else None
    return place_layers(
        own, config.block_size, activations, has_head, element, width, has_assistant, eagle3
    )
