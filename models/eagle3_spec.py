"""An EAGLE-3 head: one Llama layer that reads the residual stream at several of the target's."""

import math
from dataclasses import dataclass

from tandem.models.architecture import EMBEDDING, FINAL_NORM, LM_HEAD, Architecture
from tandem.models.specs.attention import AttentionSpec
from tandem.models.specs.shapes import Shapes, prefix_shapes

LAYER, FUSION = "model.layers.0", "model.fc"
FUSION_NORM, PART_NORMS = "model.input_norm", "model.fc_norm"


@dataclass(frozen=True)
class Eagle3Spec:
    decoder: Architecture  # of its one layer, whose attention has twice the inputs
    target_hidden: int
    # Ascending. It reads the inputs of these layers; one past the last is that layer's output.
    aux_layers: tuple[int, ...]
    draft_vocab_size: int
    norm_before_residual: bool = False  # the layer adds to its normed input, and not the raw one
    norm_before_fc: bool = False  # one RMSNorm on all the target's states together
    fc_norm: bool = False  # or one on each
    norm_output: bool = False  # the next draft starts from the state after the final norm
    has_embedding: bool = False  # of its own; without one it takes the target's
    has_lm_head: bool = True  # likewise

    @property
    def attention(self) -> AttentionSpec:
        [mixer] = self.decoder.mixers
        assert isinstance(mixer, AttentionSpec)
        return mixer

    @property
    def hidden_size(self) -> int:
        return self.decoder.config.hidden_size

    @property
    def fused_size(self) -> int:
        return len(self.aux_layers) * self.target_hidden

    def weight_shapes(self) -> Shapes:
        hidden = self.hidden_size
        layer = self.decoder.layer_shapes(0) | {"hidden_norm.weight": (hidden,)}
        for name, outputs in self.attention.projections.items():
            layer[f"self_attn.{name}.weight"] = (outputs, 2 * hidden)
        shapes = prefix_shapes(LAYER, layer)
        shapes |= {f"{FUSION}.weight": (hidden, self.fused_size), FINAL_NORM: (hidden,)}
        if self.norm_before_fc:
            shapes[f"{FUSION_NORM}.weight"] = (self.fused_size,)
        for part in range(len(self.aux_layers) * self.fc_norm):
            shapes[f"{PART_NORMS}.{part}.weight"] = (self.target_hidden,)
        if self.has_embedding:
            shapes[EMBEDDING] = (self.decoder.config.vocab_size, hidden)
        if self.has_lm_head:
            shapes[LM_HEAD] = (self.draft_vocab_size, hidden)
        return shapes

    @property
    def draft_parameters(self) -> int:
        """Those that one draft reads."""
        shapes = self.weight_shapes()
        layer = sum(math.prod(shapes[name]) for name in shapes if name.startswith(LAYER))
        return layer + self.draft_vocab_size * self.hidden_size
