"""Drafts with an MTP or EAGLE-3 head, whose keys, values and states lie in the target's blocks.

They are cached, preempted and handed off with those blocks, and a row needs nothing else to draft.
"""

from typing import Protocol

from tandem.engine.kv_cache.kv_pool import KVPool
from tandem.engine.spec_decode.draft_sampler import DraftSampler
from tandem.models.layers.lm_head import LMHead
from tandem.ops.batch import BoundBatch, SharedShape, StepShape
from tandem.ops.device import Device
from tandem.ops.kernels import DraftVocabulary
from tandem.ops.layer_cache import LayerCache
from tandem.ops.tensor import Tensor


class DraftHead(Protocol):
    """One decoder layer that runs each token on the state of the token before."""

    hidden_size: int  # of those states
    vocab_size: int  # of its logits
    vocabulary: DraftVocabulary | None
    lm_head: LMHead
    needs_final_states: bool  # as for a `Proposer`

    def __call__(
        self, batch: BoundBatch, previous_hidden: Tensor, cache: LayerCache, shape: StepShape
    ) -> tuple[Tensor, Tensor]:
        """Runs the packed tokens. Returns their states for `lm_head`, and for the next draft."""

    def run_experts(self, shared: SharedShape) -> None:
        """Serves other groups that call the head with this `shared`, for a group that does not."""

    def target_states(self, final_states: Tensor, tokens: int) -> Tensor:
        """What it takes from the target for each token of the step that has just run."""

    def fill_cache(
        self, batch: BoundBatch, previous_hidden: Tensor, cache: LayerCache, tokens: int
    ) -> None:
        """With one layer, keys and values need neither attention nor the MLP."""


class HeadProposer:
    def __init__(self, device: Device, head: DraftHead, target: BoundBatch) -> None:
        rows, tokens = target.batch.length.shape[0], target.buffers.token_ids.shape[0]
        self._kernels = device.kernels
        self._head = head
        self.needs_final_states = head.needs_final_states
        self._sampler = DraftSampler(device, target, head.vocab_size, head.vocabulary)
        self._previous = device.zeros([tokens, head.hidden_size], device.activations)
        self._by_entry = device.zeros([rows, head.hidden_size], device.activations)

    def propose(self, bound: BoundBatch, pool: KVPool, shape: StepShape) -> None:
        kernels, head, own = self._kernels, self._head, self._sampler.batch
        decodes, state = shape.decodes, self._previous
        kernels.begin_drafts(bound, own, decodes)
        for draft in range(bound.width - 1):
            kernels.pack(own, decodes, decodes)
            if draft == 0:  # later drafts go on from the head's own output
                kernels.load_hidden_states(own, self._by_entry, pool.states, state, decodes)
            out, state = head(own, state, pool.caches[-1], shape)
            kernels.gather(own.buffers.slot_tokens, out, self._by_entry, decodes)
            head.lm_head(self._by_entry, self._sampler.logits, decodes)
            self._sampler.sample(bound, decodes)

    def run_experts(self, drafts: int, shared: SharedShape) -> None:
        for _ in range(drafts):
            self._head.run_experts(shared)

    def observe(self, bound: BoundBatch, pool: KVPool, hidden: Tensor, tokens: int) -> None:
        """Writes the head's entries from the target's states, over those that drafting left."""
        hidden = self._head.target_states(hidden, tokens)
        self._kernels.load_hidden_states(bound, hidden, pool.states, self._previous, tokens)
        self._kernels.save_hidden_states(bound, hidden, pool.states, tokens)
        self._head.fill_cache(bound, self._previous, pool.caches[-1], tokens)
        self._kernels.barrier()  # or rank 0 might offer or free blocks that others still write
