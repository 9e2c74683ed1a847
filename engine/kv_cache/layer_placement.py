"""Fits the caches of a model's layers into one pool of equal blocks.

Layers with equal specs form a group. The first group, which attends furthest back, sets the size
of a block: `block_size` tokens of all its layers. Another group cuts its layers into tables of as
many, and its blocks hold fewer tokens if those are larger. A recurrent state spans many blocks.

The pool's heads are what ranks divide: each holds an equal run of every group's own heads.
"""

import math
from collections import Counter
from dataclasses import replace

from tandem.core.engine_config import KVCacheDType
from tandem.core.errors import TandemError
from tandem.engine.batch_limits import GroupShape
from tandem.engine.kv_cache.kv_layout import AttentionPlace, KVLayout, StatePlace
from tandem.models.architecture import Architecture
from tandem.models.eagle3_spec import Eagle3Spec
from tandem.models.specs.kv_cache import AttentionCacheSpec, KVCacheSpec, RecurrentStateSpec
from tandem.ops.tensor import DType


def place_layers(
    architecture: Architecture,
    block_size: int,
    dtype: DType,
    has_head: bool,
    element: KVCacheDType = "auto",
    width: int = 1,
    has_assistant: bool = False,
    eagle3: Eagle3Spec | None = None,
) -> KVLayout:
    """`architecture` and `eagle3` are one rank's, and `width` is the most tokens of a decoding row
    in a step. A head adds a layer and a hidden state, and an assistant only the state."""
    layers = range(architecture.config.num_hidden_layers + has_head)
    owners = [layer for layer in layers if architecture.kv_layer(layer) == layer]
    specs = [architecture.mixer_in(layer).cache_spec() for layer in owners]
    indices = [owners.index(architecture.kv_layer(layer)) for layer in layers]  # into `specs`
    hidden = architecture.config.hidden_size * (has_head or has_assistant)
    if eagle3:
        hidden = eagle3.hidden_size
        indices.append(len(specs))
        specs.append(_joining(eagle3.attention.cache_spec(), specs))
    counts = Counter(spec for spec in specs if isinstance(spec, AttentionCacheSpec))
    states = [spec for spec in specs if isinstance(spec, RecurrentStateSpec)]
    if len({spec.planes for spec in counts}) != 1 or len(set(states)) > 1:
        raise TandemError(
            "config.json: a model with no attention layer, with both latent and other attention, "
            "or with recurrent layers of several sizes is not supported"
        )
    ordered = sorted(counts, key=lambda spec: -(spec.window or math.inf))
    first, heads = ordered[0], math.gcd(*(spec.heads for spec in specs))
    layout = KVLayout(counts[first], heads, block_size, first.head_dim, dtype, hidden, first.planes)
    layout = replace(layout, rope_dim=first.rope_dim, element=element)

    groups, sizes = {}, []
    for spec in ordered:
        ratio = _run_bytes(layout, spec, 1) / _run_bytes(layout, first, 1)
        parts = min(1 << max(round(math.log2(ratio)), 0), block_size)
        groups[spec] = GroupShape(spec.window, -(-counts[spec] // layout.layers), parts)
        sizes.append(_run_bytes(layout, spec, parts))
    unit = 16 * math.lcm(*(spec.heads // heads for spec in ordered))
    if (slab_bytes := -(-max(sizes) // unit) * unit) > layout.slab_bytes:
        layout = replace(layout, padded_slab_bytes=slab_bytes)

    places = _places(specs, groups, layout.layers, width)
    state_bytes = sum(p.heads // heads * p.head_bytes for p in places if isinstance(p, StatePlace))
    state_blocks = -(-state_bytes // (layout.layers * layout.planes * layout.page_bytes))
    places = tuple(places[index] for index in indices)
    return replace(layout, groups=tuple(groups.values()), state_blocks=state_blocks, places=places)


def _joining(spec: AttentionCacheSpec, others: list[KVCacheSpec]) -> AttentionCacheSpec:
    """A group for one layer would leave most of its blocks empty. So a windowed one keeps all its
    tokens, if that lets it join the others."""
    unbounded = replace(spec, window=0)
    return unbounded if unbounded in others else spec


def _run_bytes(layout: KVLayout, spec: AttentionCacheSpec, parts: int) -> int:
    """What the spec's heads need of one of the pool's slabs."""
    tokens = layout.block_size // parts
    own = replace(layout, block_size=tokens, head_dim=spec.head_dim, rope_dim=spec.rope_dim)
    return spec.heads // layout.heads * own.slab_bytes


def _places(
    specs: list[KVCacheSpec], groups: dict[AttentionCacheSpec, GroupShape], layers: int, width: int
) -> tuple[AttentionPlace | StatePlace, ...]:
    order, places = list(groups), list[AttentionPlace | StatePlace]()
    for layer, spec in enumerate(specs):
        earlier = specs[:layer].count(spec)
        if isinstance(spec, RecurrentStateSpec):
            size = spec.head_bytes + width * spec.token_bytes
            places.append(StatePlace(earlier, spec.heads, size))
        else:
            before = sum(groups[other].tables for other in order[: order.index(spec)])
            table, slot = divmod(earlier, layers)
            parts = groups[spec].parts
            places.append(AttentionPlace(slot, spec.heads, before + table, parts, spec.head_dim))
    return tuple(places)
