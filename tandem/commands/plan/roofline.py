"""The bytes that a model's steps must read and the arithmetic that they must do.

It counts matrices as they are stored, the experts that a batch is expected to choose, the keys and
values within each layer's window, and a read and a write of each recurrent state.
"""

import math
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace

from tandem.commands.plan.counting_device import packed_bytes
from tandem.commands.plan.first_expert import with_first_expert
from tandem.core.engine_config import KVCacheDType
from tandem.core.parallel import ParallelConfig
from tandem.engine.kv_cache.kv_layout import KVLayout
from tandem.models.architecture import Architecture
from tandem.models.loader.sharding import shard_architecture
from tandem.models.quantization.config import is_layer_matrix
from tandem.models.quantization.method import QuantMethod
from tandem.models.quantization.rounding import BFLOAT16, Precision
from tandem.models.specs.attention import AttentionSpec
from tandem.models.specs.gated_delta import GatedDeltaSpec
from tandem.models.specs.kv_cache import AttentionCacheSpec
from tandem.models.specs.latent_attention import MLASpec
from tandem.ops.quant_gemm import Element, MatrixShape

_EXPERT = re.compile(r"\bexperts\.(\d+)\.")
_BLOCK_SIZE = 16  # any will do, for the bytes of a token
_ONE_RANK = ParallelConfig()


@dataclass
class Matrices:
    """Sums over the layers' matrices of one element type, either dense ones or experts."""

    element: Element
    are_experts: bool
    chosen_share: float  # of them, by one token
    stored_bytes: int = 0
    parameters: float = 0  # that one token is multiplied with on this rank, on average
    activations: float = 0  # the inputs and outputs of those

    def share_read(self, tokens: float) -> float:
        """Tokens are taken to choose their experts evenly, and apart from each other."""
        return 1 - math.pow(1 - self.chosen_share, tokens)

    def bytes_read(self, tokens: float) -> float:
        return self.stored_bytes * self.share_read(tokens)


@dataclass(frozen=True)
class AttentionLayers:
    """Sums over equal layers."""

    window: float  # infinite for full attention
    token_bytes: float  # of the cache
    pair_flops: int  # for a token and one that it attends to
    prompt_pair_flops: int  # the same for a prompt's token

    def keys(self, context: float) -> float:
        return min(context, self.window)

    def pairs(self, prompt: float) -> float:
        return self.keys(prompt) * (prompt - self.keys(prompt) / 2)


@dataclass(frozen=True)
class Roofline:
    """Of one rank, for text and without speculation."""

    matrices: tuple[Matrices, ...]
    head_parameters: int  # of the LM head, which is in bfloat16
    attention: tuple[AttentionLayers, ...]
    state_bytes: int  # of a request's float32 matrices, in all recurrent layers

    @classmethod
    def of(
        cls,
        architecture: Architecture,
        quantization: str | None = None,
        kv_cache_dtype: KVCacheDType = "auto",
        parallel: ParallelConfig = _ONE_RANK,
        expands_latents: bool = False,  # whether prompts take MLA's expanded form where they can
    ) -> "Roofline":
        own = shard_architecture(architecture, parallel.tensor, parallel.expert)
        config, precision = architecture.config, architecture.precision(quantization)
        attention, state_bytes = [], 0
        for mixer, layers in Counter(map(own.mixer_in, range(config.num_hidden_layers))).items():
            if isinstance(mixer, GatedDeltaSpec):
                state_bytes += layers * mixer.value_heads * mixer.key_size * mixer.value_size * 4
                continue
            assert isinstance(mixer, AttentionSpec | MLASpec), "a new mixer needs its costs here"
            cache = mixer.cache_spec()
            token_bytes = layers * _token_bytes(cache, kv_cache_dtype)
            flops = layers * 2 * mixer.heads * (2 * cache.head_dim + cache.rope_dim)
            prompt_flops = flops
            if expands_latents and isinstance(mixer, MLASpec) and mixer.is_expandable:
                prompt_flops = layers * mixer.heads * mixer.expanded_pair_flops
            window = cache.window or math.inf
            attention.append(AttentionLayers(window, token_bytes, flops, prompt_flops))
        matrices = _sum_matrices(with_first_expert(own), precision, parallel)
        head = config.vocab_size * config.hidden_size // parallel.tensor
        return cls(matrices, head, tuple(attention), state_bytes)

    def cache_bytes(self, context: float) -> float:
        """What a decoding request moves in a step."""
        keys = sum(layers.keys(context) * layers.token_bytes for layers in self.attention)
        return keys + 2 * self.state_bytes

    def attention_flops(self, prompt: float) -> float:
        return sum(each.pairs(prompt) * each.prompt_pair_flops for each in self.attention)

    def seconds(self, lengths: Sequence[tuple[int, int]], bandwidth: float, flops: float) -> float:
        """For requests of these prompt and output lengths, which come at once: prefill at the
        matmul rate, and then steps that read the weights once, or multiply if that takes longer."""
        body = sum(each.parameters for each in self.matrices)
        total = sum(2 * body * n + self.attention_flops(n) for n, _ in lengths) / flops
        for step in range(1, max(output for _, output in lengths)):
            contexts = [n + step for n, output in lengths if output > step]
            read = sum(each.bytes_read(len(contexts)) for each in self.matrices)
            multiplied = 2 * (body + self.head_parameters) * len(contexts)
            total += max((read + 2 * self.head_parameters) / bandwidth, multiplied / flops)
            total += sum(map(self.cache_bytes, contexts)) / bandwidth
        return total


def _token_bytes(cache: AttentionCacheSpec, element: KVCacheDType) -> float:
    layout = KVLayout(1, cache.heads, _BLOCK_SIZE, cache.head_dim, "bfloat16", element=element)
    layout = replace(layout, planes=cache.planes, rope_dim=cache.rope_dim)
    return layout.block_bytes / _BLOCK_SIZE


def _sum_matrices(
    architecture: Architecture, precision: Precision, parallel: ParallelConfig
) -> tuple[Matrices, ...]:
    """Expert 0 stands for all that take text."""
    holders = parallel.ranks if parallel.expert else 1  # that divide the experts among them
    sums: dict[tuple[Element, bool], Matrices] = {}
    for index in range(architecture.config.num_hidden_layers):
        moe = architecture.experts_in(index)
        for name, shape in architecture.layer_shapes(index).items():
            if len(shape) != 2 or ((expert := _EXPERT.search(name)) and expert[1] != "0"):
                continue
            count, chosen = 1, 1.0
            if moe and expert:
                count = (moe.count + parallel.redundant_experts) // holders
                chosen = moe.top_k / holders
            name = f"model.layers.{index}.{name}"
            element, size = _stored_as(architecture, precision, name, *shape)
            key = element, bool(expert)
            total = sums.setdefault(key, Matrices(*key, chosen / count))
            total.stored_bytes += count * size
            total.parameters += chosen * math.prod(shape)
            total.activations += chosen * sum(shape)
    return tuple(sums.values())


def _stored_as(
    architecture: Architecture, precision: Precision, name: str, rows: int, columns: int
) -> tuple[Element, int]:
    """A matrix's element, and its bytes with its scales."""
    if (stored := architecture.quantization) and (method := stored.layer_method(name)):
        return method.element, _checkpoint_bytes(method, rows, columns)
    rounded = precision.experts if _EXPERT.search(name) else precision.dense
    if rounded != BFLOAT16 and is_layer_matrix(name):
        return rounded.element, packed_bytes(MatrixShape(rounded, rows, columns))
    return "bfloat16", 2 * rows * columns


def _checkpoint_bytes(method: QuantMethod, rows: int, columns: int) -> int:
    """Each tensor counts in the narrowest type that it may have, by safetensors' names."""
    return sum(
        math.prod(rule.shapes[0]) * min(int(re.findall(r"\d+", t)[0]) for t in rule.types) // 8
        for rule in method.tensor_rules(rows, columns).values()
        if rule.is_required
    )
