"""The gated delta rule (Gated DeltaNet): linear attention with a state of fixed size."""

from dataclasses import dataclass, replace
from typing import ClassVar, Self

from tandem.core.config import DeviceName
from tandem.models.specs.kv_cache import RecurrentStateSpec
from tandem.models.specs.shapes import Shapes
from tandem.ops.gated_delta import state_bytes


@dataclass(frozen=True)
class GatedDeltaSpec:
    """Neighbouring value heads share the queries and keys of one key head."""

    module: ClassVar[str] = "linear_attn"
    output: ClassVar[str] = "out_proj"

    key_heads: int
    value_heads: int
    key_size: int
    value_size: int
    conv_size: int  # the tokens that the causal convolution covers
    eps: float  # of the gated RMSNorm on each head's output

    @property
    def projections(self) -> dict[str, int]:
        """The outputs of each: queries, keys, values, the norm's gate, beta and the decay."""
        keys, values = self.key_heads * self.key_size, self.value_heads * self.value_size
        sizes = (keys, keys, values, values, self.value_heads, self.value_heads)
        return dict(zip("qkvzba", sizes, strict=True))

    def weight_shapes(self, hidden: int) -> Shapes:
        """Checkpoints fuse these parts. Apart, ranks can slice each of them by heads."""
        sizes = self.projections
        shapes: Shapes = {f"in_proj_{x}.weight": (size, hidden) for x, size in sizes.items()}
        shapes |= {f"conv1d_{x}.weight": (sizes[x], 1, self.conv_size) for x in "qkv"}
        shapes["A_log"] = shapes["dt_bias"] = (self.value_heads,)
        shapes["norm.weight"] = (self.value_size,)
        shapes["out_proj.weight"] = (hidden, sizes["v"])
        return shapes

    def cache_spec(self) -> RecurrentStateSpec:
        fixed, per_token = state_bytes(self.key_size, self.value_size, self.conv_size)
        group = self.value_heads // self.key_heads
        return RecurrentStateSpec(self.key_heads, group * fixed, group * per_token)

    def unsupported_features(self, device: DeviceName) -> dict[str, bool]:
        features = {
            "linear_num_value_heads that is no multiple of linear_num_key_heads": (
                not 0 < self.key_heads <= self.value_heads or self.value_heads % self.key_heads != 0
            ),
            f"linear_conv_kernel_dim {self.conv_size}": self.conv_size < 1,
            f"on a GPU, linear_conv_kernel_dim {self.conv_size}, which is not 4,": (
                device == "cuda" and self.conv_size != 4
            ),
        }
        sizes = {"linear_key_head_dim": self.key_size, "linear_value_head_dim": self.value_size}
        for key, size in sizes.items():
            features[f"{key} {size}, which is no multiple of 16,"] = size % 16 != 0 or size <= 0
            features[f"on a GPU, {key} {size}, which is not 128,"] = (
                device == "cuda" and size != 128
            )
        return features

    def divided_counts(self, ranks: int) -> dict[str, int]:
        return {"linear attention key heads": self.key_heads}

    def shard(self, ranks: int) -> Self:
        return replace(
            self, key_heads=self.key_heads // ranks, value_heads=self.value_heads // ranks
        )
