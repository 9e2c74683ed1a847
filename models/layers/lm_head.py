"""The LM head. Ranks split it by vocabulary and all-gather the logits, so all sample alike."""

from dataclasses import dataclass

import numpy as np

from tandem.models.layers.layer_loader import LayerLoader
from tandem.models.layers.linear import Linear
from tandem.ops.device import HostArray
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
    whole = loader.read(f"{name}.weight")
    ids = np.arange(whole.shape[0]) if ids is None else ids
    if group:
        # A GPU's matmul is faster for a multiple of 8 outputs, so the last shards may overlap.
        per_rank = min(8 * -(-len(ids) // (8 * group.size)), len(ids))
        ids = ids[min(group.rank * per_rank, len(ids) - per_rank) :][:per_rank]
    weight = device.matrix(device.from_array(device.library.rows(whole, ids.tolist())))
    if not group:
        return LMHead(device.kernels, weight, None, softcap=softcap)
    local_logits = device.zeros([rows, len(ids)], "float32")
    return ParallelLMHead(device.kernels, weight, None, softcap=softcap, local_logits=local_logits)
