"""The Architecture: what sets one model apart from another, and the weight shapes it implies."""

import math
from dataclasses import dataclass, field
from functools import cached_property

from tandem.core.config import DeviceName
from tandem.core.errors import TandemError
from tandem.core.model_config import ModelConfig
from tandem.models.quantization.config import QuantConfig
from tandem.models.quantization.registry import read_quantization
from tandem.models.quantization.rounding import Precision
from tandem.models.specs.feed_forward import MoESpec, mlp_shapes
from tandem.models.specs.mixer import MixerSpec
from tandem.models.specs.shapes import Shapes, prefix_shapes
from tandem.models.specs.tower import TowerSpec

EMBEDDING = "model.embed_tokens.weight"
FINAL_NORM = "model.norm.weight"
LM_HEAD = "lm_head.weight"


@dataclass(frozen=True)
class Architecture:
    """A model as the shared layers see it. Each file in families/ builds one from config.json."""

    config: ModelConfig
    # One for each layer, or a pattern that repeats. An MTP head has the last.
    mixers: tuple[MixerSpec, ...]
    mlp_bias: bool = False
    experts: MoESpec | None = None
    sandwich_norm: bool = False  # each branch is normed again before it joins the residual
    mtp_is_extra_layer: bool = False  # the checkpoint stores the MTP head as one more layer
    tower: TowerSpec | None = None
    # Layers that config.json says not to run, and that a checkpoint may still hold.
    skipped_layers: tuple[int, ...] = field(default=(), compare=False)

    @cached_property
    def quantization(self) -> QuantConfig | None:
        """The format of the checkpoint's matrices, if they are quantized."""
        return read_quantization(self.config.quantization_config)

    def precision(self, flag: str | None) -> Precision:
        """What --quantization rounds to. For a quantized checkpoint it only names the format."""
        return Precision.of(None if self.quantization else flag, bool(self.experts))

    def check(self, device: DeviceName) -> None:
        """Refuses what the kernels would get wrong or cannot run."""
        c = self.config
        _ = self.quantization
        unsupported = {
            f"hidden_act {c.hidden_act!r}": c.hidden_act not in ("silu", "swish"),
            "use_sliding_window": c.use_sliding_window,
            "on a GPU, a hidden_size or intermediate_size that is no multiple of 8": (
                device == "cuda" and (c.hidden_size | c.intermediate_size) % 8 != 0
            ),
        }
        unsupported |= self.experts.unsupported_features(device) if self.experts else {}
        unsupported |= self.tower.unsupported_features(device) if self.tower else {}
        mixers = (mixer.unsupported_features(device) for mixer in self.mixers)
        for features in (*mixers, unsupported):
            for feature, is_used in features.items():
                if is_used:
                    raise TandemError(f"config.json: {feature} is not supported")

    def mixer_in(self, layer: int) -> MixerSpec:
        is_head = layer >= self.config.num_hidden_layers
        return self.mixers[-1 if is_head else layer % len(self.mixers)]

    def experts_in(self, layer: int) -> MoESpec | None:
        return self.experts if self.experts and layer in self.experts.layers else None

    def weight_shapes(self) -> Shapes:
        c = self.config
        shapes: Shapes = {EMBEDDING: (c.vocab_size, c.hidden_size), FINAL_NORM: (c.hidden_size,)}
        if not c.tie_word_embeddings:
            shapes[LM_HEAD] = shapes[EMBEDDING]
        for index in range(c.num_hidden_layers):
            shapes |= prefix_shapes(f"model.layers.{index}", self.layer_shapes(index))
        return shapes | self.tower.weight_shapes() if self.tower else shapes

    def layer_shapes(self, index: int) -> Shapes:
        hidden, experts = self.config.hidden_size, self.experts_in(index)
        norm_names = ["input", "post_attention", *["pre_mlp", "post_mlp"] * self.sandwich_norm]
        norms: Shapes = {f"{norm}_layernorm.weight": (hidden,) for norm in norm_names}
        mlp = (
            experts.weight_shapes(hidden, self.mlp_bias)
            if experts
            else mlp_shapes(hidden, self.config.intermediate_size, self.mlp_bias)
        )
        mixer = self.mixer_in(index)
        mixing = prefix_shapes(mixer.module, mixer.weight_shapes(hidden))
        return norms | mixing | prefix_shapes("mlp", mlp)

    def active_parameters(self, index: int) -> int:
        """How many of a layer's parameters one token uses, so without the experts not chosen."""
        total, e = sum(map(math.prod, self.layer_shapes(index).values())), self.experts_in(index)
        unused_units = e.count * sum(e.sizes) - e.top_k * e.size if e else 0
        return total - 3 * unused_units * self.config.hidden_size
