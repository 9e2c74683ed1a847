"""--max-num-queued-reqs, with a reserve so that one client cannot shut the others out."""

from collections import Counter

from tandem.core.request import Client

_RESERVE_SHARE = 8  # the reserve is this part of the limit, and a client's use this part of that


class RequestLimit:
    """Counts the requests in flight. Past the limit, only clients that have few get more in."""

    def __init__(self, limit: int) -> None:
        self.limit = limit
        self.in_flight = 0
        self._reserve = limit // _RESERVE_SHARE
        self._counts: Counter[Client | str] = Counter()  # by client, and by address

    def has_room(self, address: str, user: str | None, count: int) -> bool:
        """`user` is None until a body is parsed. An idle ingress takes any number, or some could
        never run."""
        if not self.in_flight or self.in_flight + count <= self.limit:
            return True
        own = 0 if user is None else self._counts[address, user]
        return (
            self.in_flight + count <= self.limit + self._reserve
            and own + count <= max(self._reserve // _RESERVE_SHARE, 1)
            # An address may make up as many users as it likes.
            and self._counts[address] + count <= self.limit + self._reserve // 2
        )

    def add(self, address: str, user: str | None, count: int) -> None:
        """`count` is negative for requests that leave."""
        self.in_flight += count
        keys: list[Client | str] = [address] if user is None else [address, (address, user)]
        for key in keys:
            self._counts[key] += count
            if not self._counts[key]:
                del self._counts[key]
