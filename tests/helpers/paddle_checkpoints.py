"""Checkpoints as Paddle's tools save them, made from weights under Hugging Face's names."""

import json
import shutil
import warnings

import numpy as np
from safetensors.numpy import save_file

with warnings.catch_warnings():
    warnings.filterwarnings("ignore", message="No ccache found")
    import paddle

FUSED = {"q_proj": ("qkv_proj", "k_proj", "v_proj"), "gate_proj": ("up_gate_proj", "up_proj")}
COLUMN_PARALLEL = ("q_proj", "k_proj", "v_proj", "gate_proj", "up_proj", "lm_head", "embed_tokens")
COLUMN_PARALLEL += ("q_b_proj", "kv_b_proj")
ROW_PARALLEL = ("o_proj", "down_proj")


def rank_shard(name, values, rank, ranks, head_size):
    """What one rank holds of a weight. Too few KV heads are repeated."""
    projection = name.split(".")[-2]
    if projection in ("k_proj", "v_proj") and (heads := len(values) // head_size) < ranks:
        return np.split(values, heads)[rank * heads // ranks]
    if projection in COLUMN_PARALLEL:
        return np.array_split(values, ranks)[rank]
    return (
        np.split(values, ranks, 1)[rank]
        if projection in ROW_PARALLEL and values.ndim == 2
        else values
    )


def paddle_state(weights, rank=0, ranks=1, head_size=64, prefix="ernie", dtype="bfloat16"):
    """One rank's state dict. ERNIE fuses its projections, and keeps its router in float32."""
    weights = {name: rank_shard(name, x, rank, ranks, head_size) for name, x in weights.items()}
    for name in list(weights) if prefix == "ernie" else []:
        if (projection := name.split(".")[-2]) in FUSED:
            fused, *others = FUSED[projection]
            parts = [
                weights.pop(name.replace(projection, member)) for member in (projection, *others)
            ]
            weights[name.replace(projection, fused)] = np.concatenate(parts)
    state = {}
    for name, values in weights.items():
        is_linear = name.endswith(".weight") and "embed_tokens" not in name
        tensor = paddle.to_tensor(np.ascontiguousarray(values.T if is_linear else values))
        is_router = ".gate." in name or "moe_statics" in name
        state[name.replace("model.", f"{prefix}.")] = tensor if is_router else tensor.astype(dtype)
    return state


def copy_config(source, folder):
    folder.mkdir(parents=True, exist_ok=True)
    shutil.copy(source / "config.json", folder)
    return folder


def save_shards(folder, state, suffix="safetensors", count=3):
    """With an index. Safetensors go through NumPy, which turns bfloat16 into uint16."""
    stem, weight_map = "model" if suffix == "safetensors" else "model_state", {}
    for shard in range(count):
        file = f"{stem}-{shard + 1:05}-of-{count:05}.{suffix}"
        part = {name: state[name] for name in list(state)[shard::count]}
        if suffix == "safetensors":
            save_file(
                {name: x.numpy() for name, x in part.items()}, folder / file, {"format": "np"}
            )
        else:
            paddle.save(part, str(folder / file))
        weight_map |= dict.fromkeys(part, file)
    (folder / f"{stem}.{suffix}.index.json").write_text(json.dumps({"weight_map": weight_map}))


def save_whole(folder, state, **options):
    paddle.save(state, str(folder / "model_state.pdparams"), **options)


def save_ranks(folder, weights, ranks, **options):
    for rank in range(ranks):
        state = paddle_state(weights, rank, ranks, **options)
        paddle.save(state, str(folder / f"model_state.tp{rank:02}.pdparams"))
