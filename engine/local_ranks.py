"""Followers as child processes, for an engine that has no Ray to start them."""

import os
import socket
import sys
from collections.abc import Sequence
from subprocess import Popen

from tandem.core.config import DeviceName
from tandem.core.errors import TandemError
from tandem.engine.ranks import Leader

_COMMAND = (sys.executable, "-P", "-m", "tandem.engine.follower")


def start_followers(size: int, device: DeviceName) -> Leader:
    cards = _cards(size) if device == "cuda" else []
    ends, children = [], []
    for rank in range(1, size):
        variables = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
        variables |= seen_by(rank, cards) if cards else {}
        near, far = socket.socketpair()
        with far:  # in a session of its own, since Ctrl-C is for the leader to handle
            child = Popen(_COMMAND, stdin=far.fileno(), env=variables, start_new_session=True)
        ends.append(near)
        children.append(child)

    def reap(_: object) -> None:
        for child in children:
            child.kill()
            child.wait()

    leader = Leader(ends)
    leader.lost.add_done_callback(reap)
    return leader


def seen_by(rank: int, cards: Sequence[str]) -> dict[str, str]:
    """A process works on its first visible card. NCCL goes directly only to those that it sees."""
    return {"CUDA_VISIBLE_DEVICES": ",".join([*cards[rank:], *cards[:rank]])}


def _cards(count: int) -> list[str]:
    from tandem.ops.cuda import visible_cards

    cards = visible_cards()
    if len(cards) < count:
        raise TandemError(f"{count} ranks need a GPU each, and this process sees {len(cards)}")
    return cards[:count]
