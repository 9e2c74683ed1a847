"""The proposer interface, and the n-gram proposer. Drafts change a step's cost, never a token."""

from typing import Protocol

from tandem.engine.kv_cache.kv_pool import KVPool
from tandem.ops.batch import BoundBatch
from tandem.ops.kernels import Kernels
from tandem.ops.tensor import Tensor


class Proposer(Protocol):
    """Both methods only launch kernels, so that they replay in the step's graph."""

    def propose(self, bound: BoundBatch, pool: KVPool, decodes: int) -> None:
        """Opens a step: gives each of the first entries up to `bound.width - 1` drafts."""

    def observe(self, bound: BoundBatch, pool: KVPool, hidden: Tensor, tokens: int) -> None:
        """Closes every step, with or without drafts. `hidden` has the packed tokens' states."""


class NgramProposer:
    """Expects a request to repeat itself. Its only state is the row's tokens."""

    def __init__(self, kernels: Kernels) -> None:
        self._kernels = kernels

    def propose(self, bound: BoundBatch, pool: KVPool, decodes: int) -> None:
        self._kernels.draft_ngram(bound, decodes)

    def observe(self, bound: BoundBatch, pool: KVPool, hidden: Tensor, tokens: int) -> None:
        pass
