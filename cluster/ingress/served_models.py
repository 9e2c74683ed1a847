"""The names that a request's `model` may have: the model's own, and its adapters'."""

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from tandem.cluster.common.adapter_table import AdapterTable
from tandem.core.config import ServeConfig


class ServedModel(NamedTuple):
    name: str  # for the response
    adapter: str = ""  # its digest


class ServedModels:
    def __init__(self, config: ServeConfig) -> None:
        self.table = AdapterTable()  # the controller's latest; any thread may read it
        self.own_names = config.served_model_names
        self._holds: Counter[int] = Counter()  # by the table's version

    @property
    def names(self) -> tuple[str, ...]:
        return (*self.own_names, *filter(None, self.table.by_name))

    @property
    def oldest_version(self) -> int:
        """No request here has an adapter from an earlier table."""
        return min(self._holds, default=self.table.version)

    def find(self, name: str | None) -> ServedModel | None:
        is_own = not name or name in self.own_names
        adapter = self.table.by_name.get("" if is_own else str(name))
        if is_own:
            return ServedModel(self.own_names[0], adapter.digest if adapter else "")
        return ServedModel(str(name), adapter.digest) if adapter else None

    @contextmanager
    def holding(self) -> Iterator[None]:
        """Whatever `find` gives meanwhile stays on the actors until the block ends."""
        self._holds[version := self.table.version] += 1
        try:
            yield
        finally:
            self._holds -= Counter([version])
