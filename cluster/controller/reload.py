"""The EngineSpec for the weights that a /wake_up names, in place of the launch's."""

from dataclasses import dataclass, fields
from pathlib import Path

from tandem.cluster.common.messages import CheckpointLocation
from tandem.core.hub import find_folder
from tandem.engine.engine_spec import EngineSpec
from tandem.text.renderer import Renderer


@dataclass(frozen=True)
class ReloadedSpec(EngineSpec):
    launch: EngineSpec

    def renderer(self) -> Renderer:
        """Grammars need the ingress's tokens, and a trainer may have saved no tokenizer."""
        return self.launch.renderer()


def locate_checkpoint(name: str) -> CheckpointLocation:
    """A folder may exist only where the actors run, so they are left to look for it. A hub name
    is settled here, so that an actor that starts later gets the same revision."""
    if name.startswith(("/", "~")):
        return CheckpointLocation(name, name)
    folder = find_folder(name)
    if Path(name).is_dir():
        return CheckpointLocation(name, str(folder))
    return CheckpointLocation(name, name, tuple(folder.glob("*.json")))


def spec_for(checkpoint: CheckpointLocation | None, launch: EngineSpec) -> EngineSpec:
    if checkpoint is None:
        return launch
    config = launch.config
    if config.load_format == "dummy":  # a loop may start so, and bring its weights later
        config = config.model_copy(update={"load_format": "auto"})
    settings = {field.name: getattr(launch, field.name) for field in fields(launch)}
    settings |= {"config": config, "source": checkpoint.source, "fetched": checkpoint.fetched}
    return ReloadedSpec(**settings, launch=launch)
