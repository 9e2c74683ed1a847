"""Blueprints for other weights than the launch's, and a guard for files that a trainer rewrites."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, fields
from pathlib import Path

from tandem.cluster.common.messages import Origin
from tandem.core.errors import TandemError
from tandem.core.hub import find_folder
from tandem.engine.setup import Blueprint
from tandem.models.checkpoint import UnreadableWeights
from tandem.text.prompter import Prompter

_WEIGHT_SUFFIXES = (".safetensors", ".pdparams")


class BadCheckpoint(TandemError):
    """The fault is in the model's files, and not in the machine."""


@dataclass(frozen=True)
class Reloaded(Blueprint):
    launch: Blueprint

    def prompter(self) -> Prompter:
        """Grammars need the ingress's tokens, and a trainer may have saved no tokenizer."""
        return self.launch.prompter()


def locate(name: str) -> Origin:
    """A folder may exist only where the actors run, so they are left to look for it. A hub name
    is settled here, so that an actor that starts later gets the same revision."""
    if name.startswith(("/", "~")):
        return Origin(name, name)
    folder = find_folder(name)
    if Path(name).is_dir():
        return Origin(name, str(folder))
    return Origin(name, name, tuple(folder.glob("*.json")))


def blueprint_for(origin: Origin | None, launch: Blueprint) -> Blueprint:
    if origin is None:
        return launch
    config = launch.config
    if config.load_format == "dummy":  # a loop may start so, and bring its weights later
        config = config.model_copy(update={"load_format": "auto"})
    settings = {field.name: getattr(launch, field.name) for field in fields(launch)}
    settings |= {"config": config, "source": origin.source, "fetched": origin.fetched}
    return Reloaded(**settings, launch=launch)


@contextmanager
def steady_files(blueprint: Blueprint) -> Iterator[None]:
    """Around a load, which might else give a blend of two checkpoints the digest of one."""
    try:
        _ = blueprint.weights, blueprint.head
    except (TandemError, OSError) as error:
        raise BadCheckpoint(str(error)) from None
    before = _stamps(blueprint)
    try:
        yield
    except UnreadableWeights as error:
        raise BadCheckpoint(str(error)) from None
    if changed := before.items() ^ _stamps(blueprint).items():
        raise BadCheckpoint(
            f"{min(changed)[0]} changed while it was loaded; wait until it is written"
        )


def _stamps(blueprint: Blueprint) -> dict[Path, tuple[int, int, int]]:
    stamps = {}
    for place in filter(None, (blueprint.folder, blueprint.config.mtp_weights)):
        for path in (place, *place.glob("*")):
            if path.suffix in _WEIGHT_SUFFIXES:
                with suppress(OSError):
                    stat = path.stat()
                    stamps[path] = (stat.st_ino, stat.st_size, stat.st_mtime_ns)
    return stamps
