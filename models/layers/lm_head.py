"""The LM head. Ranks split it by vocabulary and all-gather the logits, so all sample alike."""

from dataclasses import dataclass

import numpy as np

from tandem.models.layers.layer_loader import LayerLoader
from tandem.models.layers.linear import Linear
from tandem.models.loader.weight_source import DerivedWeight, LazyWeight
from tandem.ops.device import Device, HostArray
from tandem.ops.kernels import DraftVocabulary
from tandem.ops.tensor import Tensor


@dataclass(frozen=True, kw_only=True)
class LMHead(Linear):
    softcap: float  # 0 for none

    def __call__(self, x: Tensor, out: Tensor, tokens: int) -> None:
        super().__call__(x, out, tokens)
        if self.softcap:
            self.kernels.soft_cap(out, self.softcap, tokens)


@dataclass(frozen=True, kw_only=True)
class ParallelLMHead(LMHead):
    local_logits: Tensor  # [rows, this rank's tokens] float32

    def __call__(self, x: Tensor, out: Tensor, tokens: int) -> None:
        super().__call__(x, self.local_logits, tokens)
        self.kernels.all_gather(self.local_logits, out, tokens)

    def local_shard(self) -> Linear:
        return Linear(self.kernels, self.weight, None)


def load_lm_head(
    loader: LayerLoader, name: str, rows: int, softcap: float, ids: HostArray | None = None
) -> LMHead:
    """An LM head for up to `rows` rows at a time, over the tokens `ids` or the whole vocabulary.
    It is held in bfloat16, however it is stored."""
    device, group = loader.device, loader.device.kernels.group
    if ids is None and not group:
        whole_head = loader.unquantized_linear(name)
        return LMHead(device.kernels, whole_head.weight, whole_head.bias, softcap=softcap)
    whole = loader.source.weight(f"{loader.prefix}{name}.weight")
    ids, repeated = np.arange(whole.shape[0]) if ids is None else ids, 0
    if group:
        # A GPU's matmul is faster for a multiple of 8 outputs, so the last shards may overlap.
        per_rank = min(8 * -(-len(ids) // (8 * group.size)), len(ids))
        first = min(group.rank * per_rank, len(ids) - per_rank)
        ids, repeated = ids[first:][:per_rank], group.rank * per_rank - first
    # The rows that the rank before has too are read apart, so that the ranks' parts lie end to end
    # for the digest.
    runs = filter(len, np.split(ids, [repeated]))
    weight = loader.matrix(*(_rows(device, whole, run) for run in runs))
    if not group:
        return LMHead(device.kernels, weight, None, softcap=softcap)
    local_logits = device.zeros([rows, len(ids)], "float32")
    return ParallelLMHead(device.kernels, weight, None, softcap=softcap, local_logits=local_logits)


def load_draft_vocabulary(
    device: Device, ids: HostArray | None, vocab_size: int
) -> DraftVocabulary | None:
    """For an LM head over the tokens `ids`, which ascend."""
    if ids is None:
        return None
    indices = np.full(vocab_size, -1, np.int32)
    indices[ids] = np.arange(len(ids))
    return DraftVocabulary(device.put(ids), device.put(indices))


def _rows(device: Device, whole: LazyWeight, ids: HostArray) -> LazyWeight:
    """It reads the ascending ids from the first row to the last."""
    part = whole.part(0, span := range(int(ids[0]), int(ids[-1]) + 1))
    if len(span) == len(ids):
        return part
    return DerivedWeight(
        whole=(len(ids), whole.shape[1]),
        compute=lambda: device.library.rows(part.read(device), (ids - span.start).tolist()),
    )
