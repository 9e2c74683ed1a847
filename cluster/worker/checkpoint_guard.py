"""NEEDS A DOCSTRING."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from tandem.cluster.common.errors import BadCheckpoint
from tandem.core.errors import TandemError
from tandem.engine.spec import EngineSpec
from tandem.models.loader.checkpoint import UnreadableWeights

_WEIGHT_SUFFIXES = (".safetensors", ".pdparams")


@contextmanager
def guard_checkpoint(spec: EngineSpec) -> Iterator[None]:
    """Around a load, which might else give a blend of two checkpoints the digest of one."""
    try:
        _ = spec.weights, spec.head
    except (TandemError, OSError) as error:
        raise BadCheckpoint(str(error)) from None
    before = _stamps(spec)
    try:
        yield
    except UnreadableWeights as error:
        raise BadCheckpoint(str(error)) from None
    if changed := before.items() ^ _stamps(spec).items():
        raise BadCheckpoint(
            f"{min(changed)[0]} changed while it was loaded; wait until it is written"
        )


def _stamps(spec: EngineSpec) -> dict[Path, tuple[int, int, int]]:
    stamps = {}
    for place in filter(None, (spec.folder, spec.config.mtp_weights)):
        for path in (place, *place.glob("*")):
            if path.suffix in _WEIGHT_SUFFIXES:
                with suppress(OSError):
                    stat = path.stat()
                    stamps[path] = (stat.st_ino, stat.st_size, stat.st_mtime_ns)
    return stamps
