"""No key of config.json that changes the arithmetic is ignored, and no harmless one is refused."""

import dataclasses
import inspect
import json
import re

import pytest
from transformers import AutoConfig, PreTrainedConfig

from tandem import TandemError
from tandem.engine.spec_resolution import max_length
from tandem.models.loader.config_compare import architecture_digest, require_same_architecture
from tandem.models.registry import MODEL_TYPES, config_notices, read_architecture
from tandem.models.rope import RopeConfig
from tests.helpers.tiny_models import SMALL_GEMMA4, tiny_settings

OWN_CODE = {"auto_map": {"AutoModelForCausalLM": "modeling.Model"}}
MIXED = ["sliding_attention", "full_attention"]
NOT_IN_TRANSFORMERS = {"kimi_k2", "pangu_ultra_moe", "ernie4_5_moe_vl"}
NESTED = ("text_config", "vision_config")
TOWERS = {
    family: {"vision_config": {}} for family in ("gemma4", "gemma4_unified")
}  # which is optional
SIZES = {"vocab_size", "num_hidden_layers", "num_attention_heads"}
SIZES |= {"hidden_size", "intermediate_size", "hidden_size_per_layer_input"}
# The keys of transformers' config classes that no logit depends on, and why.
WITHOUT_EFFECT = {
    "training": "attention_dropout embd_pdrop initializer_range output_router_logits resid_pdrop "
    "router_aux_loss_coef router_jitter_noise",
    "the same sums in other pieces": "pretraining_tp use_cache",
    "drafts are verified": "num_mtp_layers",
    "tokens, which the tokenizer and the processors read": "audio_token_id boa_token_id "
    "boi_token_id boi_token_index bos_token_id eoa_token_index eoi_token_id eoi_token_index "
    "eos_token_id image_end_token_id image_start_token_id image_token_id image_token_index "
    "pad_token_id video_end_token_id video_start_token_id video_token_id vision_end_token_id "
    "vision_start_token_id",
    "parts that are never run": "audio_config vision_use_head",
    "its encoder never reads it": "Gemma4VisionConfig.max_position_embeddings",
}
HARMLESS = {key for keys in WITHOUT_EFFECT.values() for key in keys.split()}


def read(folder, settings, overrides=None):
    (folder / "config.json").write_text(json.dumps(settings))
    return read_architecture(folder, overrides)


def tiny(family, **changes):
    return tiny_settings(family, model_type=family, **changes)


def default_settings(family, **changes):
    """transformers' config, and all its values, with a tower that fits the decoder."""
    config = AutoConfig.for_model(family, **changes | TOWERS.get(family, {}))
    settings = json.loads(config.to_json_string(use_diff=False))
    text = settings.get("text_config", settings)
    if "out_hidden_size" in (tower := settings.get("vision_config", {})):
        tower["out_hidden_size"] = text["hidden_size"]
    return config, settings


def keys_of(config):
    """Its fields, and the keys that it takes from its other arguments."""
    common = {field.name for field in dataclasses.fields(PreTrainedConfig)}
    taken = re.findall(r'kwargs\.(?:get|pop)\(\s*"(\w+)"', inspect.getsource(type(config)))
    return {field.name for field in dataclasses.fields(config)}.union(taken) - common


@pytest.mark.parametrize("family", sorted({*MODEL_TYPES} - NOT_IN_TRANSFORMERS))
def test_every_key_of_transformers_is_read_or_known_to_be_harmless(family, tmp_path):
    """A key is read if nonsense in it is refused."""
    changes = {"use_sliding_window": True} if family in ("qwen2", "qwen3", "qwen3_moe") else {}
    config, settings = default_settings(family, **changes)
    read(tmp_path, settings)
    parts = [(config, settings)]
    parts += [(getattr(config, key), settings[key]) for key in NESTED if key in settings]
    ignored = []
    for own, part in parts:
        outer = {"tie_word_embeddings"} if part is not settings else set()  # where that one counts
        for key in keys_of(own) - HARMLESS - {*NESTED} - outer:
            before = dict(part)
            part[key] = [["nonsense"]]
            try:
                read(tmp_path, settings)
                ignored.append(f"{type(own).__name__}.{key}")
            except TandemError:
                pass
            part.clear()
            part.update(before)
    assert {*ignored} - HARMLESS == set()


@pytest.mark.parametrize(
    ("family", "changes", "message"),
    [
        ("llama", {"per_layer_config": {"1": {"head_dim": 32}}}, "per_layer_config {'1'"),
        ("qwen3", {"rope_parameters": {"full_attention": {"rope_theta": 5.0}}}, "full_attention"),
        ("llama", OWN_CODE | {"logit_scale": 0.5}, "logit_scale 0.5 is not supported"),
        ("llama", OWN_CODE | {"sliding_window": 64}, "sliding_window 64 is not supported"),
        ("qwen2", OWN_CODE | {"rope_scaling": {"alpha": 8}}, "alpha 8 in rope_scaling is not"),
        ("mixtral", OWN_CODE | {"scoring_func": "sigmoid"}, "scoring_func 'sigmoid' is not"),
        ("qwen3", OWN_CODE | {"layer_types": MIXED}, "layer_types .* is not supported"),
        ("qwen3", {"rope_theta": 1, "rope_scaling": {"type": "yarn"}}, "rope_theta above 1; got 1"),
        ("llama", {"vocab_size": 10**18}, "vocab_size is invalid: the limit is 4,194,304"),
        ("gemma2", {"num_hidden_layers": 100000}, "num_hidden_layers .* the limit is 1,024"),
        ("mixtral", {"num_local_experts": 10**9}, "num_local_experts .* the limit is 16,384"),
        ("ministral", {"layer_types": ["full_attention"]}, "layer_types has 1 entries"),
        ("ministral", {"sliding_window": None}, "needs a sliding_window"),
        ("gpt_oss", {"layer_types": ["chunked_attention"] * 2}, "'chunked_attention' in layer_"),
        ("minimax_m2", {"attn_type_list": [1, 0]}, "attn_type_list is invalid"),
        ("minimax_m2", {"qk_norm_type": "per_head"}, "qk_norm_type is invalid"),
        ("gemma3_text", {"use_bidirectional_attention": True}, "use_bidirectional_attention"),
        ("gemma3_text", {"hidden_activation": "relu"}, "hidden_activation is invalid"),
        ("gemma4_text", SMALL_GEMMA4 | {"vocab_size_per_layer_input": 9}, "9 is less than vocab"),
        ("gemma4_text", {"num_kv_shared_layers": 1}, "no full_attention layer has KV of its own"),
        ("gemma4_text", {"num_kv_shared_layers": 10**30}, "no full_attention layer has KV"),
        ("gemma4_text", SMALL_GEMMA4 | {"enable_moe_block": True}, "use_double_wide_mlp with"),
        ("gemma4_text", {"per_layer_config": {"2": {"skip": ["mlp"]}}}, "not support 'skip'"),
        ("gemma4_text", {"per_layer_config": {"0": {"head_dim": 32}}}, "differs among sliding"),
        ("gemma4_text", {"enable_moe_block": True}, "enable_moe_block needs num_experts"),
        ("qwen3_next", {"attn_output_gate": False}, "attn_output_gate is invalid"),
        ("qwen3_5_text", {"output_gate_type": "sigmoid"}, "output_gate_type is invalid"),
        ("qwen3_5_moe_text", {"norm_topk_prob": False}, "norm_topk_prob is invalid"),
        ("deepseek_v3", OWN_CODE | {"index_topk": 2048}, "index_topk 2048 is not supported"),
        ("deepseek_ref", {"index_topk": 2048}, r"implement sparse attention \(index_topk\)"),
        ("glm_moe_dsa", {}, "'glm_moe_dsa' is not supported: .* sparse attention"),
        ("nemotron_h", {}, "'nemotron_h' is not supported: .* Mamba layers"),
        ("granitemoehybrid", {"mamba_d_state": 128}, "implement Mamba layers"),
        ("gemma4_assistant", {}, "is a draft model"),
    ],
)
def test_a_key_that_is_not_implemented_is_refused_by_name(family, changes, message, tmp_path):
    with pytest.raises(TandemError, match=message):
        read(tmp_path, tiny(family, **changes))


@pytest.mark.parametrize(
    ("family", "changes", "noticed"),
    [
        ("llama", {"unsloth_fixed": True, "neftune_alpha": 5, "logit_scale": 1.0}, None),
        ("llama", {"sliding_window": 64}, "sliding_window 64"),
        ("llama", {"attn_logit_softcapping": 50.0}, "attn_logit_softcapping 50.0"),
        ("llama", OWN_CODE | {"sliding_window": 512, "rotary_dim": 64, "alibi": False}, None),
        ("qwen2", OWN_CODE | {"use_sliding_window": False, "sliding_window": 64}, None),
        ("qwen2", {"sliding_window": -1, "max_window_layers": "all"}, None),
        ("qwen2", {"dual_chunk_attention_config": {"chunk_size": 64}}, "vLLM applies it to Qwen"),
        ("qwen3", {"rope_scaling": {"attn_factor": 0.9}}, "answers will differ from vLLM's"),
        ("llama", {"rope_interleaved": True}, "rope_interleaved True"),
        ("llama", {"rope_interleaved": False}, None),
        ("qwen3", {"use_sliding_window": False, "layer_types": MIXED}, "layer_types"),
        ("qwen3", {"use_sliding_window": False, "layer_types": ["linear_attention"]}, "one type"),
        ("qwen3", {"use_sliding_window": False, "layer_types": ["full_attention"] * 2}, None),
        ("qwen3", {"use_sliding_window": True, "sliding_window": 512, "layer_types": MIXED}, None),
        ("qwen3", {"rope_scaling": {"attn_factor": 0.9}}, "attn_factor 0.9 in rope_scaling"),
        ("qwen3_moe", OWN_CODE | {"scoring_func": "softmax", "routed_scaling_factor": 1}, None),
    ],
)
def test_a_key_that_transformers_ignores_changes_nothing(family, changes, noticed, tmp_path):
    plain, found = read(tmp_path, tiny(family)), read(tmp_path, tiny(family, **changes))
    require_same_architecture(found, plain, tmp_path)
    assert architecture_digest(found) == architecture_digest(plain)
    assert [noticed in notice for notice in config_notices(tmp_path)] == [True] * bool(noticed)


@pytest.mark.parametrize(("types", "notices"), [(MIXED, 1), (["sliding_attention"] * 2, 0)])
def test_mixtrals_window_is_in_all_layers_whatever_their_types(types, notices, tmp_path):
    model = read(tmp_path, tiny("mixtral", sliding_window=64, layer_types=types))
    assert [mixer.window for mixer in model.mixers] == [64]
    assert len(config_notices(tmp_path)) == notices


@pytest.mark.parametrize(
    "override",
    [
        {"query_pre_attn_scalar": 64},
        {"final_logit_softcapping": 30.0},
        {"sliding_window_pattern": 2},
        {"rope_local_base_freq": 5e4},
    ],
    ids=str,
)
def test_an_override_reaches_a_key_that_text_config_omits(override, tmp_path):
    bare = default_settings("gemma3")[1] | {"text_config": {}}
    stated = read(tmp_path, bare | {"text_config": override})
    assert read(tmp_path, bare, override) == stated != read(tmp_path, bare)


def test_the_advice_for_a_longer_context_works_for_gemma_3(tmp_path):
    settings, scaled = tiny("gemma3_text"), {"rope_scaling": LINEAR}
    with pytest.raises(TandemError, match="raise max_position_embeddings"):
        max_length(4096, read(tmp_path, settings, scaled))
    raised = read(tmp_path, settings, scaled | {"max_position_embeddings": 4096})
    assert max_length(4096, raised) == 4096


def test_the_refusals_advice_works(tmp_path):
    read(tmp_path, tiny("llama", logit_scale=0.5, **OWN_CODE), {"logit_scale": None})


LINEAR = {"rope_type": "linear", "factor": 8.0}
LONG = {"short_factor": [1.0] * 48, "long_factor": [2.0] * 48}
OLDER_SPELLINGS = {
    "gemma2": {"num_hidden_layers": 3, "hidden_act": "gelu_pytorch_tanh"},
    "gemma3_text": {
        "layer_types": None,
        "sliding_window_pattern": 2,
        "rope_theta": 7000.0,
        "rope_local_base_freq": 300.0,
        "rope_scaling": LINEAR,
    },
    "gemma4_text": {"layer_types": None, "num_hidden_layers": 8},
    "glm4_moe": {},
    "gpt_oss": {"num_hidden_layers": 3},
    "minimax_m2": {"rotary_dim": 32},
    "phi3": {"original_max_position_embeddings": 64, "rope_scaling": {"type": "su"} | LONG},
    "qwen3": {"use_sliding_window": True, "sliding_window": 64, "max_window_layers": 1},
    "qwen3_next": {"layer_types": None, "full_attention_interval": 2},
}


@pytest.mark.parametrize("family", OLDER_SPELLINGS)
def test_a_config_means_what_transformers_turns_it_into(family, tmp_path):
    """It spells out the defaults and the layer types, and moves RoPE's keys."""
    settings = tiny(family, **OLDER_SPELLINGS[family])
    older = read(tmp_path, settings)
    newer = read(tmp_path, json.loads(AutoConfig.for_model(**settings).to_json_string()))
    assert older.mixers == newer.mixers
    require_same_architecture(newer, older, tmp_path)


@pytest.mark.parametrize("family", sorted({*MODEL_TYPES} - NOT_IN_TRANSFORMERS))
def test_absent_keys_have_transformers_defaults(family, tmp_path):
    full = default_settings(family)[1]
    bare = {key: value for key, value in full.get("text_config", full).items() if key in SIZES}
    bare = full | {"text_config": bare} if "text_config" in full else bare | {"model_type": family}
    if family == "ernie4_5":  # Tandem has Baidu's default, and the weights' shapes would tell
        bare["num_key_value_heads"] = 2
    found = read(tmp_path, bare)
    spelled_out = json.loads(AutoConfig.for_model(**bare).to_json_string(use_diff=False))
    require_same_architecture(found, read(tmp_path, spelled_out), tmp_path)


@pytest.mark.parametrize(
    ("family", "changes", "window"),
    [
        ("mistral", {"sliding_window": None}, 0),
        ("mistral", {"max_position_embeddings": 8192}, 4096),
        ("phi3", {"sliding_window": 262144}, 0),
    ],
)
def test_a_window_is_off_if_null_or_beyond_every_context(family, changes, window, tmp_path):
    settings = {key: value for key, value in tiny(family).items() if key != "sliding_window"}
    assert [mixer.window for mixer in read(tmp_path, settings | changes).mixers] == [window]


def test_gemma_3s_stated_length_is_the_scaled_one(tmp_path):
    config = read(tmp_path, tiny("gemma3_text", rope_scaling=LINEAR)).config
    assert RopeConfig.of(config).max_length(config.max_position_embeddings) == 512


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        ({"rope_theta": 9.0}, [(300, 1), (9, 8)]),
        ({"rope_scaling": {"rope_type": "linear", "factor": 2.0}}, [(300, 1), (7000, 2)]),
        ({"rope_parameters": {"sliding_attention": LINEAR}}, [(300, 8), (7000, 8)]),
    ],
)
def test_a_rope_override_changes_one_type_of_layer(overrides, expected, tmp_path):
    entries = {
        "sliding_attention": {"rope_theta": 300.0},
        "full_attention": LINEAR | {"rope_theta": 7000.0},
    }
    mixers = read(tmp_path, tiny("gemma3_text", rope_parameters=entries), overrides).mixers
    assert [(mixer.rope.rope_theta, mixer.rope.factor) for mixer in mixers[1:]] == expected
