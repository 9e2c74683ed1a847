"""Drafts with an assistant. It reads the target's keys and values, so all that it adds to a block
is the hidden state of that block's last token."""

from dataclasses import replace

from tandem.engine.kv_cache.kv_pool import KVPool
from tandem.engine.spec_decode.draft_sampler import DraftSampler, ProposerInputBatch
from tandem.engine.spec_decode.proposer import Proposer
from tandem.models.assistant import Assistant
from tandem.ops.batch import BoundBatch, StepShape
from tandem.ops.device import Device
from tandem.ops.tensor import Tensor

_PACKED = ("offsets", "token_ids", "token_rows", "positions", "coordinates", "slot_tokens")


class AssistantProposer(Proposer):
    needs_final_states = True

    def __init__(self, device: Device, assistant: Assistant, target: BoundBatch) -> None:
        rows = target.batch.length.shape[0]
        self._kernels = device.kernels
        self._assistant = assistant
        self._sampler = DraftSampler(device, target, assistant.vocab_size)
        # The assistant attends from the last computed token, for all of a step's drafts.
        own = {n: device.zeros(getattr(target.buffers, n).shape, "int32") for n in _PACKED}
        batch = ProposerInputBatch.clone(device, target.batch)
        buffers = replace(target.buffers, **own)
        self._computed = device.kernels.bind(batch, buffers, target.block_size, width=1)
        self._state = device.zeros([rows, assistant.target_hidden], device.activations)
        self._by_entry = device.zeros([rows, assistant.hidden_size], device.activations)

    def propose(self, bound: BoundBatch, pool: KVPool, shape: StepShape) -> None:
        kernels, own, state = self._kernels, self._sampler.batch, self._state
        decodes = shape.decodes
        kernels.begin_drafts(bound, own, decodes)
        kernels.begin_drafts(bound, self._computed, decodes, lag=1)
        kernels.pack(self._computed, decodes, decodes)
        for draft in range(bound.width - 1):
            kernels.pack(own, decodes, decodes)
            if draft == 0:  # later drafts go on from the assistant's own output
                kernels.load_hidden_states(own, state, pool.states, state, decodes)
            out = self._assistant(own.buffers.token_ids, state, self._computed, pool.caches, shape)
            kernels.gather(own.buffers.slot_tokens, out, self._by_entry, decodes)
            self._assistant.write_logits(self._by_entry, self._sampler.logits, decodes)
            self._sampler.sample(bound, decodes)

    def observe(self, bound: BoundBatch, pool: KVPool, hidden: Tensor, tokens: int) -> None:
        self._kernels.save_hidden_states(bound, hidden, pool.states, tokens)
        self._kernels.barrier()  # or rank 0 might offer or free blocks that others still write
