"""Estimates the cost model that a real actor would fit: the roofline, and what kernels add to it.

The constants are fitted to an H100's figures in docs/performance.md, and
`python -m benchmarks.gpu.plan_error` shows how well they hold.
"""

import math
from dataclasses import dataclass
from functools import cached_property

from tandem.commands.plan.collective_times import CollectiveTimes, routed_layers
from tandem.commands.plan.expert_load import ExpertLoad
from tandem.commands.plan.gpus import Gpu
from tandem.commands.plan.machines import Machines
from tandem.commands.plan.roofline import Matrices, Roofline
from tandem.core.step_costs import StepCostModel
from tandem.engine.engine_spec import EngineSpec
from tandem.models.specs.attention import AttentionSpec

_SIZES = (1, 2, 4, 8, 16, 32, *range(64, 512, 64), *range(512, 2048, 128), *range(2048, 8193, 512))
# Launches and small kernels, in any step.
_LAYER_SECONDS, _ROUTING_SECONDS = 17.5e-6, 8e-6
_PROMPT_STEP_SECONDS = 1e-4  # more for a step that replays no CUDA graph
_ACTIVATION_BYTES = 3  # that norms and the like move, for each input and output of a matrix
_FUSED_LAYER_SECONDS, _FUSED_ACTIVATION_BYTES = 10e-6, 1  # the same, with fused matmuls
_LOGIT_BYTES = 16  # that writing and sampling move, for each logit
_FP8_SPEEDUP = 1.75  # of a matmul, on a GPU that rounds the inputs too
_FP4_SLOWDOWN = 1.2  # of reading, since scales are wider in memory than in a checkpoint
# Reading and multiplying overlap, but not fully: a matmul takes the 2-norm of the two times.
# Experts take the sum of the two, and each one's last tile has about so many rows with no token.
_UNUSED_ROWS = 64
_UNUSED_PARALLEL_ROWS = 24  # under expert parallelism, whose tiles are sized to the mean
_ATTENTION_SHARE = 0.7  # of the matmul rate
_CACHE_SHARE, _QUANTIZED_CACHE_SHARE = 0.95, 0.76  # of the bandwidth
_STATE_PASSES = 1.4  # a decode step reads a recurrent state and its log, and seldom writes it
_RECURRENCE_FLOPS = 20  # a prompt token costs as much as so many, for each byte of state
_ROWS_PER_SM = 128  # pairs of a query token and a head, in a prompt's attention


@dataclass(frozen=True)
class StepTimes:
    """Of the slowest rank of an actor."""

    spec: EngineSpec
    gpu: Gpu
    roofline: Roofline
    collectives: CollectiveTimes
    load: ExpertLoad
    round_tokens: int  # of each group; a step with more runs its experts in rounds

    @classmethod
    def of(cls, spec: EngineSpec, machines: Machines, round_tokens: int) -> "StepTimes":
        architecture, config, parallel = spec.architecture, spec.config, spec.config.parallel
        expands = machines.gpu.is_hopper and not config.deterministic
        formats = (config.quantization, config.kv_cache_dtype)
        roofline = Roofline.of(architecture, *formats, parallel, expands)
        is_fp8 = any(each.are_experts and each.element == "fp8" for each in roofline.matrices)
        collectives = CollectiveTimes.of(
            architecture, parallel, machines, config.deterministic, is_fp8 and machines.gpu.has_fp8
        )
        load = ExpertLoad.of(architecture.experts, parallel)
        return cls(spec, machines.gpu, roofline, collectives, load, round_tokens)

    def costs(self, prompt: float, context: float, busy_groups: int) -> StepCostModel:
        """Of one attention group, while `busy_groups` have equal steps and any others are idle.

        The model's terms are linear, and windows are not. So they hold for prompts of about
        `prompt` tokens, and decoding requests of about `context`."""
        config, roofline, gpu = self.spec.architecture.config, self.roofline, self.gpu
        is_quantized = self.spec.config.kv_cache_dtype != "auto"
        cache_rate = gpu.bandwidth * (_QUANTIZED_CACHE_SHARE if is_quantized else _CACHE_SHARE)
        rate = _ATTENTION_SHARE * gpu.flops
        key_seconds = sum(
            each.keys(context) * max(each.token_bytes / cache_rate, each.pair_flops / rate)
            for each in roofline.attention
        )
        row_bytes = _LOGIT_BYTES * config.vocab_size + _STATE_PASSES * roofline.state_bytes
        heads = config.num_attention_heads / self.spec.config.tensor_parallel_size
        return StepCostModel(
            _SIZES,
            tuple(self._group_seconds(n) + self.expert_seconds(busy_groups * n, n) for n in _SIZES),
            per_logit=row_bytes / gpu.bandwidth + self.collectives.logit_seconds,
            per_key=key_seconds / context,
            per_pair=roofline.attention_flops(prompt) / rate / (prompt * prompt / 2),
            per_prompt_step=_PROMPT_STEP_SECONDS,
            min_chunk=math.ceil(gpu.sms * _ROWS_PER_SM / heads),
        )

    def expert_seconds(self, tokens: float, fullest: float) -> float:
        """The routed experts of all layers, for the tokens of all attention groups. The `fullest`
        group has so many of them."""
        rounds = math.ceil(fullest / self.round_tokens)
        return rounds * self._round_seconds(tokens / rounds)

    @cached_property
    def _is_fused(self) -> bool:
        """Whether the matmuls also do the norms, RoPE and the additions to the residual."""
        own = self.spec.architecture
        mixers = map(own.mixer_in, range(own.config.num_hidden_layers))
        return (
            self.gpu.is_hopper
            and self.spec.config.tensor_parallel_size == 1
            and not (own.sandwich_norm or own.feedforward_norms)
            and all(each.element == "bfloat16" for each in self.roofline.matrices)
            and all(isinstance(m, AttentionSpec) and not (m.qkv_bias or m.gated) for m in mixers)
        )

    def collective_seconds(self, tokens: int) -> float:
        return self.collectives.seconds(tokens, math.ceil(tokens / self.round_tokens))

    def _round_seconds(self, tokens: float) -> float:
        total, load, experts = 0.0, self.load, self.spec.architecture.experts
        unused = _UNUSED_PARALLEL_ROWS if self.spec.config.parallel.expert else _UNUSED_ROWS
        for each in self.roofline.matrices:
            if experts and each.are_experts:
                busiest = tokens * load.tokens_over_mean(tokens * experts.top_k)
                reading = _reading_seconds(each, self.gpu, tokens)
                total += reading * load.reads_over_mean(each.share_read(tokens))
                padding = min(unused / (busiest * each.chosen_share), 1)
                total += _multiplying_seconds(each, self.gpu, busiest) * (1 + padding)
                total += _activation_seconds(each, self.gpu, busiest, _ACTIVATION_BYTES)
        return total

    def _group_seconds(self, tokens: int) -> float:
        """All else that depends only on the number of an attention group's tokens."""
        architecture, roofline, gpu = self.spec.architecture, self.roofline, self.gpu
        layer_seconds = _FUSED_LAYER_SECONDS if self._is_fused else _LAYER_SECONDS
        moved = _FUSED_ACTIVATION_BYTES if self._is_fused else _ACTIVATION_BYTES
        seconds = architecture.config.num_hidden_layers * layer_seconds
        seconds += routed_layers(architecture) * _ROUTING_SECONDS
        for each in roofline.matrices:
            if not each.are_experts:
                both = _reading_seconds(each, gpu, tokens), _multiplying_seconds(each, gpu, tokens)
                seconds += math.hypot(*both) + _activation_seconds(each, gpu, tokens, moved)
        seconds += 2 * roofline.head_parameters / gpu.bandwidth
        seconds += tokens * _RECURRENCE_FLOPS * roofline.state_bytes / gpu.flops
        return seconds + self.collective_seconds(tokens)


def _reading_seconds(matrices: Matrices, gpu: Gpu, tokens: float) -> float:
    slowdown = _FP4_SLOWDOWN if matrices.element == "fp4" else 1
    return slowdown * matrices.bytes_read(tokens) / gpu.bandwidth


def _multiplying_seconds(matrices: Matrices, gpu: Gpu, tokens: float) -> float:
    speedup = _FP8_SPEEDUP if matrices.element == "fp8" and gpu.has_fp8 else 1
    return 2 * tokens * matrices.parameters / gpu.flops / speedup


def _activation_seconds(matrices: Matrices, gpu: Gpu, tokens: float, bytes_each: int) -> float:
    return tokens * bytes_each * matrices.activations / gpu.bandwidth
