"""The output matrix. Ranks divide it by tokens and gather the logits, so all sample alike."""

from dataclasses import dataclass

import numpy as np

from tandem.models.layers.layer_loader import LayerLoader
from tandem.models.layers.linear import Linear
from tandem.ops.device import HostArray
from tandem.ops.tensor import Tensor


@dataclass(frozen=True, kw_only=True)
class ParallelLMHead(Linear):
    part: Tensor  # [rows, this rank's tokens] float32

    def __call__(self, x: Tensor, out: Tensor, tokens: int) -> None:
        super().__call__(x, self.part, tokens)
        self.kernels.all_gather(self.part, out, tokens)

    def local_shard(self) -> Linear:
        return Linear(self.kernels, self.weight, None)


def load_output(load: LayerLoader, name: str, rows: int, ids: HostArray | None = None) -> Linear:
    """For up to `rows` of logits at a time: those of the tokens `ids`, or of all."""
    device, group = load.device, load.device.kernels.group
    if ids is None and not group:
        return load.exact(name)
    whole = load.read(f"{name}.weight")
    ids = np.arange(whole.shape[0]) if ids is None else ids
    if group:
        part = min(8 * -(-len(ids) // (8 * group.size)), len(ids))  # a GPU's matmul likes eights
        ids = ids[min(group.rank * part, len(ids) - part) :][:part]
    weight = device.matrix(device.from_array(device.library.rows(whole, ids.tolist())))
    if not group:
        return Linear(device.kernels, weight, None)
    return ParallelLMHead(
        device.kernels, weight, None, part=device.zeros([rows, len(ids)], "float32")
    )
