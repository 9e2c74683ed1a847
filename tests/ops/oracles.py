"""What each op should compute, the slow and plain way. Nothing here shares code with csrc/."""

import numpy as np

from tandem.engine.scheduler.output import RowStatus


def rms_norm(x, weight, eps):
    return x / np.sqrt((x * x).mean(-1, keepdims=True) + eps) * weight


def swiglu(gate_up):
    gate, up = np.split(gate_up, 2, axis=-1)
    return gate / (1 + np.exp(-gate)) * up


def geglu(gate_up):
    gate, up = np.split(gate_up, 2, axis=-1)
    return gate / 2 * (1 + np.tanh(np.sqrt(2 / np.pi) * (gate + 0.044715 * gate**3))) * up


def clamped_swiglu(gate_up, alpha, limit):
    gate, up = np.split(gate_up, 2, axis=-1)
    gate = np.minimum(gate, limit)
    return gate / (1 + np.exp(-alpha * gate)) * (np.clip(up, -limit, limit) + 1)


def rotate(heads, positions, frequencies, interleaved):
    """heads: [tokens, heads, dim]. Each pair is a complex number, and is rotated."""
    half = heads.shape[-1] // 2
    real, imaginary = (np.s_[0::2], np.s_[1::2]) if interleaved else (np.s_[:half], np.s_[half:])
    angles = np.float32(positions)[:, None, None] * np.float32(frequencies)
    rotated = (heads[..., real] + 1j * heads[..., imaginary]) * np.exp(1j * np.float64(angles))
    out = np.empty_like(heads)
    out[..., real], out[..., imaginary] = rotated.real, rotated.imag
    return out


def softmax(x):
    weights = np.exp(x - x.max(-1, keepdims=True))
    return weights / weights.sum(-1, keepdims=True)


def attention(queries, keys, values):
    """queries: [tokens, heads, dim], which are the last of keys and values: [context, kv, dim]."""
    group = queries.shape[1] // keys.shape[1]
    keys, values = (np.repeat(x, group, axis=1).transpose(1, 0, 2) for x in (keys, values))
    scores = queries.transpose(1, 0, 2) @ keys.transpose(0, 2, 1) / np.sqrt(queries.shape[-1])
    context = keys.shape[1]
    future = np.arange(context) > np.arange(context - len(queries), context)[:, None]
    return (softmax(np.where(future, -np.inf, scores)) @ values).transpose(1, 0, 2)


def latent_attention(queries, latents, rotated, scale):
    """queries: [tokens, heads, rank + rope_dim]. The others have a row for each position."""
    keys, (tokens, heads, _) = np.hstack([latents, rotated]), queries.shape
    scores = scale * (queries.reshape(tokens * heads, -1) @ keys.T).reshape(tokens, heads, -1)
    future = np.arange(len(keys)) > np.arange(len(keys) - tokens, len(keys))[:, None, None]
    return np.tensordot(softmax(np.where(future, -np.inf, scores)), latents, 1)


def positions_to_run(row, count):
    if row is None or row.status != RowStatus.RUNNING:
        return []
    known = len(row.tokens) + len(row.drafts)
    return list(range(row.computed, min(known, row.max_length - 1)))[:count]


def ends_with(tokens, phrase):
    return len(tokens) >= len(phrase) and tokens[len(tokens) - len(phrase) :] == list(phrase)


def accept(row, count, samples):
    """The tokens that verify and stop let through, and the row's status after them."""
    positions = [p for p in positions_to_run(row, count) if p >= len(row.tokens) - 1]
    output, accepted = row.tokens[row.prompt_length :], []
    for sample, draft in zip(samples[: len(positions)], [*row.drafts, None], strict=False):
        accepted.append(sample)
        so_far = output + accepted
        phrases = row.params.stop_token_sequences if len(so_far) > row.params.min_tokens else ()
        if sample in row.end_tokens or any(ends_with(so_far, phrase) for phrase in phrases):
            return accepted, RowStatus.STOPPED
        if row.prompt_length + len(so_far) == row.max_length:
            return accepted, RowStatus.AT_LENGTH
        if sample != draft:
            break
    return accepted, row.status


def penalize(logits, row, drafts_before):
    params, scores = row.params, logits.copy()
    history = row.tokens + row.drafts[:drafts_before]
    output = history[row.prompt_length :]
    for token in set(history):
        penalty = params.repetition_penalty
        scores[token] = scores[token] / penalty if scores[token] > 0 else scores[token] * penalty
    for token in set(output):
        scores[token] -= params.frequency_penalty * output.count(token) + params.presence_penalty
    for token, bias in params.logit_bias.items():
        scores[token] += bias
    if len(output) < params.min_tokens:
        scores[list(row.end_tokens)] = -np.inf
    for *start, last in params.bad_token_sequences:
        if ends_with(output, start):
            scores[last] = -np.inf
    return scores


def distribution(scores, params):
    """The probabilities after temperature and all the filters, by sorting."""
    x = scores / params.temperature
    if params.top_n_sigma:
        x = np.where(x >= x.max() - params.top_n_sigma * x[np.isfinite(x)].std(), x, -np.inf)
    if 0 < params.top_k < len(x):
        x = np.where(x >= np.sort(x)[-params.top_k], x, -np.inf)
    if params.top_p < 1:
        ranked = np.sort(x)[::-1]
        last = np.searchsorted(np.cumsum(softmax(ranked)), params.top_p)
        x = np.where(x >= ranked[last], x, -np.inf)
    return softmax(np.where(softmax(x) >= params.min_p * softmax(x).max(), x, -np.inf))


def gumbel_noise(seed, position, vocab):
    def splitmix64(x):
        x = (x ^ x >> np.uint64(30)) * np.uint64(0xBF58476D1CE4E5B9)
        x = (x ^ x >> np.uint64(27)) * np.uint64(0x94D049BB133111EB)
        return x ^ x >> np.uint64(31)

    golden = np.array([0x9E3779B97F4A7C15], np.uint64)
    key = splitmix64(splitmix64(np.array([seed], np.uint64)) + golden * np.uint64(position + 1))
    bits = splitmix64(key + golden * np.arange(1, vocab + 1, dtype=np.uint64)) >> np.uint64(32)
    return -np.log(-np.log1p(-(bits + 0.5) / 2**32))


def sample(scores, row, position):
    if row.params.temperature == 0:
        return scores.argmax()
    with np.errstate(divide="ignore"):
        logprobs = np.log(distribution(scores, row.params))
    return (logprobs + gumbel_noise(row.seed, position, len(scores))).argmax()


def ngram_drafts(row, count):
    tokens = row.tokens
    if row.status != RowStatus.RUNNING:
        return []
    for size in range(8, 0, -1):
        for end in range(len(tokens) - 1, size - 1, -1):
            if tokens[end - size : end] == tokens[-size:]:
                return (tokens[end:] * count)[: min(count, row.max_length - len(tokens) - 1)]
    return []


def apply_reasoning_budget(row, drafts_before, drawn):
    """Walks through the output, where the op searches it."""
    opening, closing, is_on, budget = row.reasoning
    spent = 0
    for index, token in enumerate((row.tokens + row.drafts[:drafts_before])[row.prompt_length :]):
        if is_on and token == closing:
            return drawn
        spent += is_on
        is_on = is_on or (index == 0 and token == opening)
    return closing if is_on and (spent >= budget or drawn in row.end_tokens) else drawn


def top_tokens(logits, count):
    return np.argsort(-logits, kind="stable")[:count].tolist()
