"""Drafts with an MTP head, whose keys, values and hidden states lie in the target's blocks.

They are cached, preempted and handed off with those blocks, and a row needs nothing else to draft.
"""

from dataclasses import dataclass

from tandem.engine.kv_cache.kv_pool import KVPool
from tandem.models.mtp import MtpHead
from tandem.ops.batch import BoundBatch, InputBatch, StepShape
from tandem.ops.device import Device
from tandem.ops.tensor import Tensor


@dataclass(frozen=True)
class ProposerInputBatch(InputBatch):
    """The target's rows as the head sees them, where each draft counts as a real token.

    `tokens` stays shared: drafting writes only past the target's length, where drafts belong.
    """

    @classmethod
    def clone(cls, device: Device, target: InputBatch) -> "ProposerInputBatch":
        own = ("length", "computed", "num_drafts", "status")
        return cls(**vars(target) | {n: device.zeros(target.length.shape, "int32") for n in own})


class MtpProposer:
    def __init__(self, device: Device, head: MtpHead, target: BoundBatch) -> None:
        rows, tokens = target.batch.length.shape[0], target.buffers.token_ids.shape[0]
        self._kernels = device.kernels
        self._head = head
        # The target packs after the last draft, so its step buffers are free until then.
        batch = ProposerInputBatch.clone(device, target.batch)
        self._draft_batch = device.kernels.bind(batch, target.buffers, target.block_size, width=1)
        self._previous = device.zeros([tokens, head.hidden_size], device.activations)
        self._by_entry = device.zeros([rows, head.hidden_size], device.activations)
        self.logits = device.zeros([rows, head.vocab_size], "float32")
        self._scores = device.zeros([rows, head.vocab_size], "float32")  # after penalties

    def propose(self, bound: BoundBatch, pool: KVPool, decodes: int) -> None:
        kernels, head, own = self._kernels, self._head, self._draft_batch
        shape, state = StepShape(decodes, decodes, decodes, decodes), self._previous
        kernels.begin_drafts(bound, own, decodes)
        for draft in range(bound.width - 1):
            kernels.pack(own, decodes, decodes)
            if draft == 0:  # later drafts go on from the head's own output
                kernels.load_hidden_states(own, self._by_entry, pool.states, state, decodes)
            state = head(own, state, pool.caches[-1], shape)
            kernels.gather(own.buffers.slot_tokens, state, self._by_entry, decodes)
            head.lm_head(self._by_entry, self.logits, decodes)
            kernels.penalize(own, self.logits, self._scores, decodes, head.vocabulary)
            kernels.draft(bound, own, self.logits, self._scores, decodes, head.vocabulary)

    def observe(self, bound: BoundBatch, pool: KVPool, hidden: Tensor, tokens: int) -> None:
        """Writes the head's entries from the target's states, over those that drafting left."""
        self._kernels.load_hidden_states(bound, hidden, pool.states, self._previous, tokens)
        self._kernels.save_hidden_states(bound, hidden, pool.states, tokens)
        self._head.fill_cache(bound, self._previous, pool.caches[-1], tokens)
        self._kernels.barrier()  # or rank 0 might offer or free blocks that others still write
