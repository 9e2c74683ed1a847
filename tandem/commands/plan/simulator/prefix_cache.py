"""One actor's prefix cache, in the traces' blocks. The engine counts the memory of held ones."""

from collections import OrderedDict
from collections.abc import Sequence

from tandem.commands.plan.simulator.batch import SimulatedRequest
from tandem.commands.plan.simulator.workload import CACHE_BLOCK
from tandem.core.block_hashes import has_prefix_hash
from tandem.core.prefix_hash_set import PrefixHashSet

_ROUTED_DEPTHS = [depth for depth in range(1, 4096) if has_prefix_hash(depth)]


def prefix_hashes(blocks: Sequence[int]) -> list[tuple[int, int]]:
    """As for a real prompt, the router knows only some of its prefixes."""
    if not blocks:
        return []
    return [(blocks[d - 1], d * CACHE_BLOCK) for d in _ROUTED_DEPTHS if d <= len(blocks)]


class PrefixCache:
    def __init__(self) -> None:
        self.prefix_hashes = PrefixHashSet()
        self._holders: dict[int, int] = {}
        self._unheld: OrderedDict[int, None] = OrderedDict()  # the next to be evicted comes first
        self._held_by: dict[SimulatedRequest, int] = {}  # how many of its blocks

    def match(self, request: SimulatedRequest) -> int:
        """The tokens of its longest cached prefix."""
        for index, block in enumerate(request.blocks):
            if block not in self._holders and block not in self._unheld:
                return index * CACHE_BLOCK
        return len(request.blocks) * CACHE_BLOCK

    def hold(self, request: SimulatedRequest, tokens: int) -> None:
        """The request now has the blocks of its first `tokens`, and others can find them."""
        if not request.blocks:
            return
        start, blocks = self._held_by.get(request, 0), request.blocks[: tokens // CACHE_BLOCK]
        self._held_by[request] = max(len(blocks), start)
        for block in blocks[start:]:
            self._holders[block] = self._holders.get(block, 0) + 1
            self._unheld.pop(block, None)
        for digest, _ in prefix_hashes(blocks):
            self.prefix_hashes.add(digest)

    def release(self, request: SimulatedRequest) -> None:
        for block in reversed(request.blocks[: self._held_by.pop(request, 0)]):
            self._holders[block] -= 1
            if not self._holders[block]:
                del self._holders[block]
                self._unheld[block] = None

    def evict_down_to(self, tokens: int) -> None:
        while self._unheld and len(self._unheld) * CACHE_BLOCK > tokens:
            self.prefix_hashes.discard(self._unheld.popitem(last=False)[0])
