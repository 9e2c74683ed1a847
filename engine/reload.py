"""The EngineSpec for the weights that an update or a wake-up names, in place of the launch's."""

from dataclasses import dataclass, fields, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from tandem.core.hub import Location, find_folder
from tandem.engine.engine_spec import EngineSpec
from tandem.models.loader.checkpoint import Checkpoint
from tandem.models.loader.file_versions import FileVersions
from tandem.models.loader.weight_source import WeightSource
from tandem.text.renderer import Renderer


@dataclass(frozen=True)
class CheckpointLocation:
    """Where an update or a wake-up found its weights."""

    name: str  # as the caller gave it
    source: str  # this and the next as in an EngineSpec
    fetched: tuple[Path, ...] = ()


@dataclass(frozen=True)
class ReloadedSpec(EngineSpec):
    launch: EngineSpec

    def renderer(self) -> Renderer:
        """Grammars need the ingress's tokens, and a trainer may have saved no tokenizer."""
        return self.launch.renderer()


@dataclass(frozen=True)
class _FileSpec(EngineSpec):
    """The weights are in this file, and all else is where it was."""

    file: Path

    @cached_property
    def weights(self) -> WeightSource:
        own = self.architecture
        layout = (own.skipped_layers, True, own.quantization, own.stored)
        return Checkpoint(self.file, own.weight_shapes(), "auto", *layout)

    def file_versions(self) -> FileVersions:
        return FileVersions(str(self.file), {})


def locate_checkpoint(name: str, launch: EngineSpec) -> CheckpointLocation:
    """A folder may exist only where the actors run, so they are left to look for it. A hub name
    is settled here, so that an actor that starts later gets the same commit."""
    if name.startswith(("/", "~")):
        return CheckpointLocation(name, name)
    config = launch.config
    revision = config.revision if name == config.model else None  # it is of that repository alone
    if launch.adapters.of_model and name == launch.source:
        revision = launch.location.commit  # on which the adapter was trained
    location = Location.of(name, find_folder(name, revision, config.download_dir))
    return CheckpointLocation(name, location.source, location.fetched)


def spec_for(checkpoint: CheckpointLocation | None, launch: EngineSpec) -> EngineSpec:
    if checkpoint is None:
        return replace(launch)  # which opens its files again
    config = launch.config
    if config.load_format == "dummy":  # a loop may start so, and bring its weights later
        config = config.model_copy(update={"load_format": "auto"})
    moved = replace(launch, config=config, location=Location(checkpoint.source, checkpoint.fetched))
    return ReloadedSpec(**_settings(moved), launch=launch)


def spec_for_file(file: Path, spec: EngineSpec) -> EngineSpec:
    return _FileSpec(**_settings(spec), file=file)


def _settings(spec: EngineSpec) -> dict[str, Any]:
    return {field.name: getattr(spec, field.name) for field in fields(EngineSpec)}
