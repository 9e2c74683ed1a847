"""What two actors must have in common before one may use the other's KV blocks."""

from dataclasses import dataclass, fields, replace
from typing import NamedTuple, Self

from tandem.core.errors import TandemError

# Raise it with any change to the bits or the layout of a KV block, or to a logit's bits.
NUMERICS_VERSION = 4


class FingerprintMismatch(TandemError):
    pass


class WeightDigests(NamedTuple):
    weights: str
    mtp_head: str


@dataclass(frozen=True)
class Fingerprint:
    block_size: int
    mtp_head: str  # a hash of its weights, or "none"; its entries are in the blocks too
    kv_dtype: str
    kv_shape: str  # layers, heads and head size
    model_config: str  # a hash of everything in it that affects the arithmetic
    weights: str  # a hash of the checkpoint's bytes
    kernels: str  # NUMERICS_VERSION, the instruction set, and whether they are batch-invariant
    quantization: str = "none"

    @property
    def digests(self) -> WeightDigests:
        return WeightDigests(self.weights, self.mtp_head)

    def with_weights(self, digests: WeightDigests) -> Self:
        return replace(self, weights=digests.weights, mtp_head=digests.mtp_head)

    def require_same(self, theirs: "Fingerprint") -> None:
        for field in fields(self):
            here, there = getattr(self, field.name), getattr(theirs, field.name)
            if here != there:
                raise FingerprintMismatch(f"{field.name} is {here} here but {there} at the sender")
