"""Refuses a checkpoint that a trainer is still writing while a worker loads it."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from tandem.cluster.common.errors import BadCheckpoint
from tandem.core.errors import TandemError
from tandem.engine.engine_spec import EngineSpec
from tandem.models.loader.checkpoint import UnreadableWeights

_WEIGHT_SUFFIXES = (".safetensors", ".pdparams")


@contextmanager
def guard_checkpoint(spec: EngineSpec) -> Iterator[None]:
    """Wraps a load, which might otherwise mix two checkpoints under the digest of one."""
    try:
        _ = spec.weights, spec.head
    except (TandemError, OSError) as error:
        raise BadCheckpoint(str(error)) from None
    before = _file_versions(spec)
    try:
        yield
    except UnreadableWeights as error:
        raise BadCheckpoint(str(error)) from None
    if changed := before.items() ^ _file_versions(spec).items():
        raise BadCheckpoint(
            f"{min(changed)[0]} changed while it was loaded; wait until it is written"
        )


def _file_versions(spec: EngineSpec) -> dict[Path, tuple[int, int, int]]:
    versions = {}
    for place in filter(None, (spec.folder, spec.config.mtp_weights)):
        for path in (place, *place.glob("*")):
            if path.suffix in _WEIGHT_SUFFIXES:
                with suppress(OSError):
                    stat = path.stat()
                    versions[path] = (stat.st_ino, stat.st_size, stat.st_mtime_ns)
    return versions
