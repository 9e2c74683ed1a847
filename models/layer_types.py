"""`layer_types` in config.json, which says for each layer how it mixes tokens."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from tandem.core.errors import TandemError, short_repr
from tandem.core.model_config import FULL_ATTENTION, ModelConfig
from tandem.models.rope import RopeConfig
from tandem.models.specs.attention import AttentionSpec
from tandem.models.specs.mixer import MixerSpec

FULL, SLIDING, LINEAR = FULL_ATTENTION, "sliding_attention", "linear_attention"


def full_every(period: int, c: ModelConfig, others: str = SLIDING) -> list[str]:
    """Each run of `period` layers ends in one with full attention."""
    return [others if (layer + 1) % period else FULL for layer in range(c.num_hidden_layers)]


def with_window(attention: AttentionSpec, window: int, c: ModelConfig) -> AttentionSpec:
    """A window that no context can fill, as Phi-3.5 states one, is none."""
    is_reached = window < RopeConfig.of(c).max_length(c.max_position_embeddings)
    return replace(attention, window=window if is_reached else 0)


def windowed_mixers(
    layer_types: Sequence[str],
    c: ModelConfig,
    window: int,
    full: AttentionSpec,
    sliding: AttentionSpec | None = None,
) -> tuple[MixerSpec, ...]:
    """`sliding` is for layers that differ from `full` in more than their window."""
    if SLIDING in layer_types and not window:
        raise TandemError(f"config.json: layer_types has {SLIDING!r}, which needs a sliding_window")
    return mixers_of(layer_types, c, {FULL: full, SLIDING: with_window(sliding or full, window, c)})


def mixers_of(
    layer_types: Sequence[str], c: ModelConfig, by_type: Mapping[str, MixerSpec]
) -> tuple[MixerSpec, ...]:
    """One for each layer, or just one if they are all the same."""
    if len(layer_types) != c.num_hidden_layers:
        raise TandemError(
            f"config.json: layer_types has {len(layer_types)} entries, "
            f"but num_hidden_layers is {c.num_hidden_layers}"
        )
    for layer_type in layer_types:
        if layer_type not in by_type:
            raise TandemError(
                f"config.json: {short_repr(layer_type)} in layer_types is not supported; "
                f"this family has {' and '.join(by_type)}"
            )
    mixers = tuple(by_type[layer_type] for layer_type in layer_types)
    return mixers[:1] if all(mixer == mixers[0] for mixer in mixers) else mixers
