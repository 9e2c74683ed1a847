"""The order in which waiting requests are served, at an ingress and in an engine."""

import heapq
import itertools
from collections import OrderedDict
from collections.abc import Hashable, Iterator
from typing import Any, Generic, NamedTuple, Protocol, TypeVar

from tandem.core.request import Client

Item = TypeVar("Item", bound=Hashable)

_MAX_PASSES = 7  # turns in a row on which priority may pass over the client that is next


class Queueable(Protocol):
    """The fields of a `Request` that decide its turn."""

    @property
    def priority(self) -> int: ...
    @property
    def client(self) -> Client: ...
    @property
    def name(self) -> str: ...


class _Entry(NamedTuple):
    by_priority: tuple[Hashable, ...]
    by_client: tuple[Hashable, ...]
    priority: int
    length: int
    number: int


class FairQueue(Generic[Item]):
    """The lowest priority goes first. Among equals, addresses take turns; within an address its
    users; and within a user its HTTP requests, each of which may have many choices.

    So that a low priority cannot starve other clients, they also take turns whatever it is, once
    in every few.
    """

    def __init__(self) -> None:
        self.tokens = 0  # of all that wait
        self._entries: dict[Item, _Entry] = {}
        self._by_priority = _Group(priority_depth=0)
        self._by_client = _Group(priority_depth=2)
        self._by_length: list[tuple[int, int, int, Item]] = []  # a heap, with some that have left
        self._numbers = itertools.count()
        self._passes = 0

    def __len__(self) -> int:
        return len(self._entries)

    def __iter__(self) -> Iterator[Item]:
        """In order of arrival."""
        return iter(self._entries)

    def __contains__(self, item: Item) -> bool:
        return item in self._entries

    def add(self, item: Item, request: Queueable, length: int) -> None:
        priority, client, own = request.priority, request.client, (request.name, item)
        paths = (priority, *client, *own), (*client, priority, *own)
        self._entries[item] = entry = _Entry(*paths, priority, length, next(self._numbers))
        self.tokens += length
        self._by_priority.add(entry.by_priority)
        self._by_client.add(entry.by_client)
        heapq.heappush(self._by_length, (priority, length, entry.number, item))

    def first(self) -> Item:
        """The one whose turn it is."""
        order = self._by_priority if self._passes < _MAX_PASSES else self._by_client
        item: Item = order.first()
        return item

    def shortest(self) -> Item:
        """Of those with the lowest priority."""
        while not self._is_waiting(self._by_length[0]):
            heapq.heappop(self._by_length)
        return self._by_length[0][-1]

    def length_of(self, item: Item) -> int:
        return self._entries[item].length

    def serve(self, item: Item) -> None:
        """Removes it, and counts that as its client's turn."""
        next_in_turn = self._entries[self._by_client.first()]
        is_pass = self._entries[item].priority < next_in_turn.priority
        self._passes = self._passes + 1 if is_pass else 0
        self._remove(item, is_turn=True)

    def discard(self, item: Item) -> None:
        if item in self._entries:
            self._remove(item, is_turn=False)

    def _remove(self, item: Item, is_turn: bool) -> None:
        entry = self._entries.pop(item)
        self.tokens -= entry.length
        self._by_priority.remove(entry.by_priority, is_turn)
        self._by_client.remove(entry.by_client, is_turn)
        if len(self._by_length) > 2 * len(self._entries):
            self._by_length = sorted(filter(self._is_waiting, self._by_length))

    def _is_waiting(self, key: tuple[int, int, int, Item]) -> bool:
        *_, number, item = key
        return item in self._entries and self._entries[item].number == number


class _Group:
    """A tree of keys whose leaves are the items. Siblings take turns, except at the depth of the
    priorities, where the lowest goes first."""

    def __init__(self, priority_depth: int) -> None:
        self._priority_depth = priority_depth
        self._members: OrderedDict[Any, _Group] = OrderedDict()  # the next in turn comes first
        self._last_served: Hashable = None

    def add(self, path: tuple[Hashable, ...]) -> None:
        key, members = path[0], self._members
        if key not in members:
            members[key] = _Group(self._priority_depth - 1)
            if self._last_served in members:  # it has had its turn, and the newcomer has not
                members.move_to_end(self._last_served)
        if path[1:]:
            members[key].add(path[1:])

    def first(self) -> Any:
        key = min(self._members) if self._priority_depth == 0 else next(iter(self._members))
        return self._members[key].first() if self._members[key]._members else key

    def remove(self, path: tuple[Hashable, ...], is_turn: bool) -> None:
        key, member = path[0], self._members[path[0]]
        if path[1:]:
            member.remove(path[1:], is_turn)
        if is_turn:
            self._last_served = key
            self._members.move_to_end(key)
        if not member._members:
            del self._members[key]
