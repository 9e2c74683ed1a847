"""Estimates the cost model that a real actor would fit: the roofline, and what kernels add to it.

The constants are fitted to an H100's figures in docs/performance.md, and
`python -m benchmarks.gpu.plan_error` shows how well they hold.
"""

import math

from tandem.commands.plan.gpus import Gpu
from tandem.commands.plan.roofline import Matrices, Roofline
from tandem.core.step_costs import StepCostModel
from tandem.models.architecture import Architecture

_SIZES = (1, 2, 4, 8, 16, 32, *range(64, 512, 64), *range(512, 2048, 128), *range(2048, 8193, 512))
# Launches and small kernels, in any step.
_LAYER_SECONDS, _ROUTING_SECONDS = 17.5e-6, 8e-6
_PROMPT_STEP_SECONDS = 1e-4  # more for a step that replays no CUDA graph
_ACTIVATION_BYTES = 3  # that norms and the like move, for each input and output of a matrix
_LOGIT_BYTES = 16  # that writing and sampling move, for each logit
_FP8_SPEEDUP = 1.75  # of a matmul, on a GPU that rounds the inputs too
_FP4_SLOWDOWN = 1.2  # of reading, since scales are wider in memory than in a checkpoint
# Reading and multiplying overlap, but not fully: a matmul takes the p-norm of the two times.
_OVERLAP = 2
# Experts take the sum of the two, and each one's last tile has about so many rows with no token.
_UNUSED_ROWS = 64
_ATTENTION_SHARE = 0.7  # of the matmul rate
_CACHE_SHARE, _QUANTIZED_CACHE_SHARE = 0.95, 0.76  # of the bandwidth
_STATE_PASSES = 1.4  # a decode step reads a recurrent state and its log, and seldom writes it
_RECURRENCE_FLOPS = 20  # a prompt token costs as much as so many, for each byte of state
_ROWS_PER_SM = 128  # pairs of a query token and a head, in a prompt's attention
_COLLECTIVE_SECONDS = 10e-6  # assumed, beside its bytes in a ring


def estimate_costs(
    architecture: Architecture,
    roofline: Roofline,
    gpu: Gpu,
    ranks: int,
    is_cache_quantized: bool,
    prompt: float,
    context: float,
) -> StepCostModel:
    """The model's terms are linear, and windows are not. So they hold for prompts of about `prompt`
    tokens, and decoding requests of about `context`."""
    config = architecture.config
    cache_rate = gpu.bandwidth * (_QUANTIZED_CACHE_SHARE if is_cache_quantized else _CACHE_SHARE)
    attention_rate = _ATTENTION_SHARE * gpu.flops
    key_seconds = sum(
        each.keys(context) * max(each.token_bytes / cache_rate, each.pair_flops / attention_rate)
        for each in roofline.attention
    )
    row_bytes = _LOGIT_BYTES * config.vocab_size + _STATE_PASSES * roofline.state_bytes
    gathered = 4 * config.vocab_size * (ranks - 1) / ranks
    return StepCostModel(
        _SIZES,
        tuple(_layers_seconds(architecture, roofline, gpu, ranks, size) for size in _SIZES),
        per_logit=row_bytes / gpu.bandwidth + gathered / gpu.link_bandwidth,
        per_key=key_seconds / context,
        per_pair=roofline.attention_flops(prompt) / attention_rate / (prompt * prompt / 2),
        per_prompt_step=_PROMPT_STEP_SECONDS,
        min_chunk=math.ceil(gpu.sms * _ROWS_PER_SM * ranks / config.num_attention_heads),
    )


def _layers_seconds(
    architecture: Architecture, roofline: Roofline, gpu: Gpu, ranks: int, tokens: int
) -> float:
    """All of a step that depends only on its number of tokens."""
    layers, hidden = architecture.config.num_hidden_layers, architecture.config.hidden_size
    routed = sum(bool(architecture.experts_in(index)) for index in range(layers))
    seconds = layers * _LAYER_SECONDS + routed * _ROUTING_SECONDS
    seconds += sum(_matmul_seconds(each, gpu, tokens) for each in roofline.matrices)
    seconds += 2 * roofline.head_parameters / gpu.bandwidth
    seconds += tokens * _RECURRENCE_FLOPS * roofline.state_bytes / gpu.flops
    if ranks > 1:
        sent = tokens * 2 * hidden * 2 * (ranks - 1) / ranks
        seconds += 2 * layers * (_COLLECTIVE_SECONDS + sent / gpu.link_bandwidth)
    return seconds


def _matmul_seconds(matrices: Matrices, gpu: Gpu, tokens: int) -> float:
    speedup = _FP8_SPEEDUP if matrices.element == "fp8" and gpu.has_fp8 else 1
    reading = matrices.bytes_read(tokens) / gpu.bandwidth
    reading *= _FP4_SLOWDOWN if matrices.element == "fp4" else 1
    multiplying = 2 * tokens * matrices.parameters / gpu.flops / speedup
    around = tokens * _ACTIVATION_BYTES * matrices.activations / gpu.bandwidth
    if matrices.are_experts:
        rows = tokens * matrices.chosen_share  # of an expert
        return reading + multiplying * (1 + min(_UNUSED_ROWS / rows, 1)) + around
    return (reading**_OVERLAP + multiplying**_OVERLAP) ** (1 / _OVERLAP) + around
