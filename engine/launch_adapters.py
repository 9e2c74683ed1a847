"""The adapters that a launch starts with: MODEL itself if it is one, and --lora-modules."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

from tandem.core.config import EngineConfig, ServeConfig
from tandem.core.errors import TandemError, short_repr
from tandem.core.foreign_checkpoints import PEFT_CONFIG, PEFT_WEIGHTS
from tandem.core.hub import Location, find_adapter, find_folder, has_tokenizer, is_folder
from tandem.core.lora_settings import DEFAULT_MAX_RANK, MAX_RANK
from tandem.core.weight_files import weight_files
from tandem.models.lora.peft_config import PeftConfig


@dataclass(frozen=True)
class LaunchAdapters:
    of_model: Location | None = None  # it applies to every request that names no other
    by_name: dict[str, Location] = field(default_factory=dict)

    @property
    def locations(self) -> dict[str, Location]:
        """The model's own has the empty name."""
        return ({"": self.of_model} if self.of_model else {}) | self.by_name


def find_base(config: EngineConfig) -> tuple[Location, Path, Location | None]:
    """The model and its folder, and the adapter that MODEL is, if it is one."""
    folder = find_folder(config.model, config.revision, config.download_dir, may_be_adapter=True)
    own = Location.of(config.model, folder)
    if not (folder / PEFT_CONFIG).exists():
        return own, folder, None
    peft = PeftConfig.read(folder)
    has_weights = any(path.name != PEFT_WEIGHTS for path in weight_files(folder))
    if is_folder(config.model) and has_weights and (folder / "config.json").exists():
        if (name := peft.base_model_name_or_path) and Path(name).resolve() != folder.resolve():
            raise TandemError(
                f"{config.model} holds a whole model beside a LoRA adapter for {short_repr(name)}, "
                "so the adapter may be merged into it already. Move the adapter's files to a "
                "folder of their own, and give that to --lora-modules unless it is merged"
            )
        return own, folder, own
    try:
        if not (name := peft.base_model_name_or_path):
            raise TandemError("its base_model_name_or_path is empty")
        base = find_folder(name, peft.revision, config.download_dir)
    except TandemError as error:
        raise TandemError(
            f"{config.model} is a LoRA adapter, but the base that its {PEFT_CONFIG} names cannot "
            f"be used: {error}. Give the base as MODEL, with --lora-modules NAME={config.model}"
        ) from None
    return Location.of(name, base), base, own


def resolve_adapters(
    config: EngineConfig, of_model: Location | None
) -> tuple[EngineConfig, LaunchAdapters]:
    """The config then has room for them, and the tokenizer that was saved with MODEL's."""
    by_name, changes = {}, dict[str, object]()
    for name, path in config.adapter_paths.items() if isinstance(config, ServeConfig) else ():
        with blaming_adapter(name):
            by_name[name] = Location.of(path, find_adapter(path, None, config.download_dir))
    adapters, ranks = LaunchAdapters(of_model, by_name), [DEFAULT_MAX_RANK]
    for name, at in adapters.locations.items():
        with blaming_adapter(name):
            folder = find_adapter(at.source, at.commit, config.download_dir)
            ranks.append(PeftConfig.read(folder).max_rank)
        if not (name or config.tokenizer) and has_tokenizer(folder):
            changes["tokenizer"] = at.source
    if adapters.locations or config.enable_lora:
        rank = config.max_lora_rank or min(max(ranks), MAX_RANK)
        changes |= {"enable_lora": True, "max_lora_rank": rank}
    return config.model_copy(update=changes), adapters


@contextmanager
def blaming_adapter(name: str) -> Iterator[None]:
    try:
        yield
    except TandemError as error:
        raise TandemError(f"the adapter {name!r}: {error}" if name else str(error)) from None
