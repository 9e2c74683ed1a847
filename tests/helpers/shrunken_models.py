"""A published config at a small size with all of its switches, run against transformers.

Head sizes, the ratios between head counts, RoPE's settings, the order of layer types and the number
of experts a token chooses stay as they are. A window shrinks, so that prompts exceed it.
"""

import copy
import json
import random

import numpy as np
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from tandem import LLM, SamplingParams
from tandem.core.model_config import text_settings
from tandem.ops.backend import Backend
from tests.helpers import tiny_vision_models as vision
from tests.helpers.agreement import TOLERANCE, measure_differences
from tests.helpers.quantized.models import FP8_INPUT_TOLERANCE
from tests.helpers.quantized.published import quantize_as_published
from tests.helpers.tiny_models import EOS, VOCAB, WINDOW, randomize

# Two of FP8's blocks, or one.
_SIZES = {
    "vocab_size": VOCAB,
    "hidden_size": 256,
    "intermediate_size": 128,
    "moe_intermediate_size": 128,
    "shared_expert_intermediate_size": 128,
    "q_lora_rank": 128,
    "sliding_window": WINDOW,
}
_HEAD_COUNTS = (
    ("num_attention_heads", "num_key_value_heads", "num_global_key_value_heads"),
    ("linear_num_key_heads", "linear_num_value_heads"),
)
_EXPERT_COUNTS = ("num_experts", "num_local_experts", "n_routed_experts")
_TRANSFORMERS_TYPES = {"kimi_k2": "deepseek_v3"}  # whose code Kimi-K2's folder has too
_GREEDY = {"temperature": 0, "max_tokens": 12, "ignore_eos": True}


def shrink(published):
    settings = copy.deepcopy(published)
    text = settings.get("text_config", settings)
    head_dim = text["hidden_size"] // text["num_attention_heads"]
    if "kv_lora_rank" not in text:
        text["head_dim"] = text.get("head_dim") or head_dim
    text |= {key: size for key, size in _SIZES.items() if text.get(key)}
    for keys in _HEAD_COUNTS:
        counts = {key: text[key] for key in keys if text.get(key)}
        text |= {key: 2 * count // min(counts.values()) for key, count in counts.items()}
    experts = max(16, 4 * text.get("n_group", 1))
    text |= {key: min(text[key], experts) for key in _EXPERT_COUNTS if text.get(key)}
    text["num_hidden_layers"] = layers = _layers_needed(settings, text)
    text |= {key: text[key][:layers] for key in ("layer_types", "attn_type_list") if key in text}
    for part in (settings, text):
        part |= {"bos_token_id": None, "pad_token_id": 0, "eos_token_id": EOS}
    return vision.shrink_vision_config(settings) if "vision_config" in settings else settings


def _layers_needed(settings, text):
    """One of each kind, and one for each of the tower's deep-stack outputs."""
    types = text.get("layer_types") or []
    deepstack = settings.get("vision_config", {}).get("deepstack_visual_indexes", ())
    first_of_each = [types.index(each) + 1 for each in types]
    return max(2, text.get("first_k_dense_replace", 0) + 1, len(deepstack), *first_of_each)


def measure_shrunken(folder, settings, modelopt_file):
    """The largest difference in a logprob, and the largest that counts as agreement."""
    model = _save(folder, settings, modelopt_file)
    llm = LLM(folder, num_blocks=512, max_num_batched_tokens=100, max_num_seqs=8, max_model_len=256)
    rng = random.Random(0)
    prompts = [rng.choices(range(vision.IMAGE), k=length) for length in (1, 17, 200)]
    results, inputs = llm.generate(prompts, SamplingParams(**_GREEDY)), {}
    if "vision_config" in settings:  # a chat would need the published tokenizer
        requests = vision.sample_requests(model, **_GREEDY)
        inputs = {request.tokens: request for request in requests}
        results += llm._run(requests, None, False, None)

    def reference(ids):
        request = inputs.get(tuple(ids[0, : -_GREEDY["max_tokens"]].tolist()))
        return model(ids, **vision.model_inputs(model, request, ids[0]) if request else {})

    errors = np.maximum(*measure_differences(reference, results))
    if Backend.choose(None, None).device == "cpu":
        return errors.max(), TOLERANCE["cpu"]
    # bfloat16 can break a near tie between two experts the other way, which changes that token.
    share = 0.9 if any(map(text_settings(settings).get, _EXPERT_COUNTS)) else 1
    has_fp8 = "fp8" in json.dumps([settings.get("quantization_config"), modelopt_file]).lower()
    tolerance = FP8_INPUT_TOLERANCE if has_fp8 else TOLERANCE["cuda"]
    return np.quantile(errors, share), tolerance


def _save(folder, settings, modelopt_file):
    """Tandem gets config.json as it was published, and not as transformers writes it."""
    own = copy.deepcopy(settings) | {"dtype": "float32", "torch_dtype": None}
    quantization = own.pop("quantization_config", None)
    own.pop("auto_map", None)
    own["model_type"] = _TRANSFORMERS_TYPES.get(own["model_type"], own["model_type"])
    if "vision_config" in own:
        model = vision.save_random_vision_model(folder, own)
    else:
        torch.manual_seed(0)
        model = AutoModelForCausalLM.from_config(AutoConfig.for_model(**own)).eval()
        randomize(model)
        model.save_pretrained(folder)
    if quantization or modelopt_file:
        quantize_as_published(folder, model, quantization, modelopt_file or None)
    (folder / "config.json").write_text(json.dumps(settings))
    return model
