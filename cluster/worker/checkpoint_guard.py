"""Refuses a checkpoint that a trainer is still writing while a worker loads it."""

from collections.abc import Iterator
from contextlib import contextmanager

from tandem.cluster.common.errors import BadCheckpoint
from tandem.core.errors import TandemError
from tandem.engine.engine_spec import EngineSpec
from tandem.models.loader.checkpoint import UnreadableWeights
from tandem.models.loader.file_versions import FileVersions


def open_checkpoint(spec: EngineSpec) -> FileVersions:
    try:
        return spec.opened_files
    except (TandemError, OSError) as error:
        raise BadCheckpoint(str(error)) from None


@contextmanager
def guard_checkpoint(spec: EngineSpec) -> Iterator[None]:
    """Wraps a load."""
    before = open_checkpoint(spec)
    try:
        yield
        before.require_unchanged(spec.file_versions())
    except UnreadableWeights as error:
        raise BadCheckpoint(str(error)) from None
