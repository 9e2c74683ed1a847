"""The proposer interface, and the n-gram proposer. Drafts change a step's cost, never a token."""

from typing import Protocol

from tandem.engine.kv_cache.kv_pool import KVPool
from tandem.ops.batch import BoundBatch, SharedShape, StepShape
from tandem.ops.kernels import Kernels
from tandem.ops.tensor import Tensor


class Proposer(Protocol):
    """Its methods only launch kernels, so that they replay in the step's graph."""

    # Whether the target's last layer must run in full for tokens that are not sampled from.
    needs_final_states: bool

    def propose(self, bound: BoundBatch, pool: KVPool, shape: StepShape) -> None:
        """Opens a step: gives each of the first entries up to `bound.width - 1` drafts. `shape` is
        that of one draft."""

    def run_experts(self, drafts: int, shared: SharedShape) -> None:
        """In place of `propose`, if only other attention groups have decoding rows."""
        return

    def observe(self, bound: BoundBatch, pool: KVPool, hidden: Tensor, tokens: int) -> None:
        """Closes every step, with or without drafts. `hidden` has the packed tokens' final
        states, if it needs them."""


class NgramProposer(Proposer):
    """Expects a request to repeat itself. Its only state is the row's tokens."""

    needs_final_states = False

    def __init__(self, kernels: Kernels) -> None:
        self._kernels = kernels

    def propose(self, bound: BoundBatch, pool: KVPool, shape: StepShape) -> None:
        self._kernels.draft_ngram(bound, shape.decodes)

    def observe(self, bound: BoundBatch, pool: KVPool, hidden: Tensor, tokens: int) -> None:
        pass
