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
from tandem.models.specs.attention import AttentionSpec
from tandem.models.specs.feed_forward import MoESpec, mlp_shapes
from tandem.models.specs.kv_cache import AttentionCacheSpec
from tandem.models.specs.mixer import MixerSpec
from tandem.models.specs.per_layer_embedding import PerLayerEmbeddingSpec
from tandem.models.specs.shapes import Shapes, prefix_shapes
from tandem.models.specs.stored_layout import AS_ASKED, StoredLayout
from tandem.models.specs.tower import TowerSpec
from tandem.ops.quant_gemm import GEGLU, SWIGLU, GatedActivation

EMBEDDING = "model.embed_tokens.weight"
FINAL_NORM = "model.norm.weight"
LM_HEAD = "lm_head.weight"
_ACTIVATIONS = {"silu": SWIGLU, "swish": SWIGLU, "gelu_pytorch_tanh": GEGLU, "gelu_new": GEGLU}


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
    swiglu_clamp: tuple[float, float] | None = None  # gpt-oss's activation: its alpha and limit
    embedding_scale: float = 1.0  # the decoder rounds it to bfloat16, as transformers does
    norm_offset: float = 0.0  # added to the weights of the norms outside the mixers, in float32
    # Gemma's form of `sandwich_norm`: other names, and a normed branch is not rounded.
    feedforward_norms: bool = False
    layer_scalar: bool = False  # a weight multiplies the residual; it needs `feedforward_norms`
    logit_softcap: float = 0.0  # logits become cap * tanh(logits / cap); 0 for no cap
    per_layer_embedding: PerLayerEmbeddingSpec | None = None  # it needs `feedforward_norms`
    double_mlp_layers: tuple[int, ...] = ()  # their dense MLP has twice the `intermediate_size`
    # Layers that config.json says not to run, and that a checkpoint may still hold.
    skipped_layers: tuple[int, ...] = field(default=(), compare=False)
    has_assistant: bool = field(default=False, compare=False)  # its makers publish one beside it
    # How the family's checkpoints name and arrange the weights.
    stored: StoredLayout = field(default=AS_ASKED, compare=False)

    @cached_property
    def quantization(self) -> QuantConfig | None:
        """The format of the checkpoint's matrices, if they are quantized."""
        return read_quantization(self.config.quantization_config, self.stored)

    @property
    def activation(self) -> GatedActivation:
        """Of every MLP and expert."""
        if self.swiglu_clamp:
            return GatedActivation.clamped_swiglu(*self.swiglu_clamp)
        return _ACTIVATIONS[self.config.hidden_act]

    @property
    def has_dense_mlp(self) -> bool:
        """Whether a layer or an MTP head would use the config's `intermediate_size`."""
        layers = map(self.experts_in, range(self.config.num_hidden_layers + 1))
        return any(not experts or experts.beside_mlp for experts in layers)

    @property
    def norm_names(self) -> tuple[str, ...]:
        """A layer's norms in the order that they run: before each branch, or on both its sides."""
        mlp = "feedforward" if self.feedforward_norms else "mlp" if self.sandwich_norm else None
        names = ("input", "post_attention", *([f"pre_{mlp}", f"post_{mlp}"] if mlp else []))
        return tuple(f"{name}_layernorm" for name in names)

    def precision(self, flag: str | None) -> Precision:
        """What --quantization rounds to. For a quantized checkpoint it only names the format."""
        return Precision.of(None if self.quantization else flag, bool(self.experts))

    def check(self, device: DeviceName) -> None:
        """Refuses what the kernels would get wrong or cannot run."""
        c = self.config
        _ = self.quantization
        caches = (mixer.cache_spec() for mixer in self.mixers)
        has_window = any(isinstance(each, AttentionCacheSpec) and each.window for each in caches)
        dense_size = c.intermediate_size if self.has_dense_mlp else 0
        unsupported = {
            f"hidden_act {c.hidden_act!r}": c.hidden_act not in _ACTIVATIONS,
            "use_sliding_window in this model": c.use_sliding_window and not has_window,
            "on a GPU, a hidden_size or intermediate_size that is no multiple of 8": (
                device == "cuda" and (c.hidden_size | dense_size) % 8 != 0
            ),
            "on a GPU, a hidden_size_per_layer_input that is no multiple of 8": (
                device == "cuda" and bool((own := self.per_layer_embedding) and own.size % 8)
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

    def kv_layer(self, layer: int) -> int:
        """The layer whose cache it reads: itself, unless it shares an earlier one's."""
        mixer = self.mixer_in(layer)
        if isinstance(mixer, AttentionSpec) and mixer.kv_layer is not None:
            return mixer.kv_layer
        return layer

    def mlp_size(self, layer: int) -> int:
        return self.config.intermediate_size * (2 if layer in self.double_mlp_layers else 1)

    def experts_in(self, layer: int) -> MoESpec | None:
        return self.experts if self.experts and layer in self.experts.layers else None

    def weight_shapes(self) -> Shapes:
        c = self.config
        shapes: Shapes = {EMBEDDING: (c.vocab_size, c.hidden_size), FINAL_NORM: (c.hidden_size,)}
        if not c.tie_word_embeddings:
            shapes[LM_HEAD] = shapes[EMBEDDING]
        for index in range(c.num_hidden_layers):
            shapes |= prefix_shapes(f"model.layers.{index}", self.layer_shapes(index))
        if self.per_layer_embedding:
            shapes |= self.per_layer_embedding.weight_shapes(c.hidden_size, c.num_hidden_layers)
        return shapes | self.tower.weight_shapes() if self.tower else shapes

    def layer_shapes(self, index: int) -> Shapes:
        hidden, experts = self.config.hidden_size, self.experts_in(index)
        shapes: Shapes = {f"{norm}.weight": (hidden,) for norm in self.norm_names}
        if self.layer_scalar:
            shapes["layer_scalar"] = (1,)
        if self.per_layer_embedding and index < self.config.num_hidden_layers:
            shapes |= self.per_layer_embedding.layer_shapes(hidden)
        mixer = self.mixer_in(index)
        shapes |= prefix_shapes(mixer.module, mixer.weight_shapes(hidden))
        if experts and not experts.beside_mlp:
            return shapes | prefix_shapes("mlp", experts.weight_shapes(hidden, self.mlp_bias))
        mlp = mlp_shapes(hidden, self.mlp_size(index), self.mlp_bias)
        shapes |= prefix_shapes("mlp", mlp)
        return shapes | experts.weight_shapes(hidden, self.mlp_bias) if experts else shapes

    @property
    def step_parameters(self) -> int:
        """Those that one token uses, in all layers and the LM head."""
        c = self.config
        layers = sum(map(self.active_parameters, range(c.num_hidden_layers)))
        return layers + c.vocab_size * c.hidden_size

    def active_parameters(self, index: int) -> int:
        """How many of a layer's parameters one token uses, so without the experts not chosen."""
        total, e = sum(map(math.prod, self.layer_shapes(index).values())), self.experts_in(index)
        if not e:
            return total
        hidden = self.config.hidden_size
        each = [sum(map(math.prod, mlp_shapes(hidden, n, e.expert_bias).values())) for n in e.sizes]
        return total - e.count * sum(each) + e.top_k * each[0]
