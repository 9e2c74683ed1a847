"""Samples drafts from the logits of a draft model, one for each row at a time."""

from dataclasses import dataclass

from tandem.ops.batch import BoundBatch, InputBatch
from tandem.ops.device import Device
from tandem.ops.kernels import DraftVocabulary


@dataclass(frozen=True)
class ProposerInputBatch(InputBatch):
    """The target's rows as a draft model sees them, where each draft counts as a real token.

    `tokens` stays shared: drafting writes only past the target's length, where drafts belong.
    """

    @classmethod
    def clone(cls, device: Device, target: InputBatch) -> "ProposerInputBatch":
        own = ("length", "computed", "num_drafts", "status")
        return cls(**vars(target) | {n: device.zeros(target.length.shape, "int32") for n in own})


class DraftSampler:
    def __init__(
        self,
        device: Device,
        target: BoundBatch,
        vocab_size: int,
        vocabulary: DraftVocabulary | None = None,
    ) -> None:
        rows, batch = target.batch.length.shape[0], ProposerInputBatch.clone(device, target.batch)
        self._kernels, self._vocabulary = device.kernels, vocabulary
        # The target packs after the last draft, so its step buffers are free until then.
        self.batch = device.kernels.bind(batch, target.buffers, target.block_size, width=1)
        self.logits = device.zeros([rows, vocab_size], "float32")  # by entry
        self._scores = device.zeros([rows, vocab_size], "float32")  # after penalties

    def sample(self, target: BoundBatch, entries: int) -> None:
        """Draws from `logits`, and advances `batch` past the draft."""
        arguments = (self.batch, self.logits, self._scores, entries, self._vocabulary)
        self._kernels.draft(target, *arguments)
