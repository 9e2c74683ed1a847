"""NEEDS A DOCSTRING."""

from collections.abc import Callable, Sequence
from typing import Any

from tandem.core.messages import Endpoint
from tandem.engine.kv_cache.kv_pool import HeadSlice, KVPool


class ObjectStore:
    """Through host memory and a store that every actor can reach."""

    name = "object_store"
    address = b""
    keeps_copies = False

    def __init__(self, pool: KVPool, put: Callable[[Any], Any], get: Callable[[Any], Any]) -> None:
        self._pool = pool
        self._put = put
        self._get = get

    def connect(self, peer: Endpoint) -> bool:
        return True

    def disconnect(self, peer: str) -> None:
        pass

    def export(self, blocks: Sequence[int]) -> object:
        return self._put(self._pool.read(blocks))

    def release(self, ticket: Any) -> None:
        """The store keeps an object for as long as anybody has its ticket."""

    def pull(
        self, peer: str, ticket: Any, blocks: Sequence[int], heads: HeadSlice | None = None
    ) -> None:
        self._pool.write(blocks, self._get(ticket), heads)
