"""EAGLE-3 heads in each maker's layout against a plain reference, and the ones that are refused."""

import pytest
import torch

from tandem import LLM, SamplingParams, TandemError
from tandem.core.config import EngineConfig
from tandem.engine.spec_resolution import resolve_spec
from tests.engine.distributed.rank_cases import GREEDY, PROMPTS, THREADED
from tests.helpers.agreement import TOLERANCE
from tests.helpers.eagle3_heads import (
    AUX_KEY,
    DRAFT_IDS,
    EAGLE3,
    LAYER,
    ReferenceHead,
    add_eagle3,
    random_tensors,
    save_eagle3,
)
from tests.helpers.tiny_models import VOCAB, edit_json, save_random_model
from tests.models.loader.test_sharding import follower_pools, run  # noqa: F401
from tests.models.test_mtp import assert_close, collect_drafts

DEPTH, DEFAULT_LAYERS = 9, (2, 4, 6)  # the third, the middle one, and the third from the end
REDUCED = {"draft_vocab_size": len(DRAFT_IDS)}
USUAL = ("lm_head", "d2t")
NARROW = LAYER | {"hidden_size": 96, "num_attention_heads": 4, "num_key_value_heads": 4}
WINDOWED = LAYER | {"layer_types": ["sliding_attention"], "sliding_window": 21}
SPECULATORS = {"speculators_model_type": "eagle3", "architectures": ["Eagle3Speculator"], **REDUCED}
NVIDIA = {
    "use_aux_hidden_state": True,
    "use_input_layernorm_in_first_layer": True,
    "use_last_layernorm": True,
    "use_mtp_layernorm": False,
    "next_layer_regular": True,
    "parallel_draft_step": 1,
}
NUMBERED = {"layer_name": "layers.0"}
# config.json, the optional tensors, how they are saved, and what the reference is told.
HEADS = {
    "SafeAILab": (LAYER | REDUCED, USUAL, {"file": "pytorch_model.bin"}, {}),
    "SafeAILab, narrower, with more KV heads": (
        NARROW | REDUCED | {"target_hidden_size": 128},
        (*USUAL, "embed_tokens"),
        {"file": "pytorch_model.bin"},
        {},
    ),
    "SpecForge, with a norm on each state": (
        LAYER
        | REDUCED
        | {"architectures": ["LlamaForCausalLMEagle3"], "tie_word_embeddings": True}
        | {"eagle_config": {AUX_KEY: [0, 3, 7]}, "fc_norm": True, "norm_output": True},
        (*USUAL, "fc_norm"),
        {},
        {"aux_layers": (1, 4, 8), "norm_output": True},
    ),
    "speculators": (
        SPECULATORS
        | {"transformer_layer_config": LAYER, "norm_before_residual": True}
        | {AUX_KEY: None, "target_hidden_size": None},
        (*USUAL, "embed_tokens"),
        NUMBERED,
        {"norm_before_residual": True},
    ),
    "speculators, with a window and Qwen3's norms": (
        SPECULATORS
        | {"transformer_layer_config": WINDOWED | {"model_type": "qwen3"}}
        | {AUX_KEY: [0, 3, 7], "norm_before_fc": True},
        (*USUAL, "input_norm", "qk_norm"),
        NUMBERED,
        {"aux_layers": (0, 3, 7), "window": 21},
    ),
    "NVIDIA, with the model's LM head, biases and four states": (
        LAYER | {"draft_vocab_size": VOCAB, "eagle_config": NVIDIA | {AUX_KEY: [8, 1, 2, 5]}},
        ("bias",),
        NUMBERED,
        {"aux_layers": (2, 3, 6, 9)},
    ),
}


@pytest.fixture(scope="module")
def target(tmp_path_factory):
    """Each layer changes the residual by a part, as in a trained model. Layers that all replace it
    would magnify a GPU's rounding."""
    folder = tmp_path_factory.mktemp("deep")
    model = save_random_model(folder, "llama", num_hidden_layers=DEPTH)
    model.model.embed_tokens.weight.data *= 8
    for layer in model.model.layers:
        layer.self_attn.o_proj.weight.data /= 4
        layer.mlp.down_proj.weight.data /= 4
    model.save_pretrained(folder)
    return folder, model


def assert_drafts_agree(folder, head, reference, backend):
    seen = collect_drafts(folder, mtp_weights=head, num_blocks=400, **EAGLE3)
    expected = [reference.logits(*draft[:2]) for draft in seen]
    assert_close([draft[2] for draft in seen], expected, TOLERANCE[backend.device])
    if "d2t" in reference.tensors:
        assert {context[-1] for context, drafts, _ in seen if drafts} <= set(DRAFT_IDS.tolist())


@pytest.mark.parametrize("name", HEADS)
def test_three_drafts_agree_with_the_reference(target, tmp_path, backend, name):
    config, optional, saving, told = HEADS[name]
    layer, told = config.get("transformer_layer_config", config), dict(told)
    aux_layers = told.pop("aux_layers", DEFAULT_LAYERS)
    tensors = random_tensors(layer, parts=len(aux_layers), optional=optional)
    reference = ReferenceHead(target[1], layer, tensors, aux_layers, **told)
    head = save_eagle3(tmp_path, config, tensors, **saving)
    assert_drafts_agree(target[0], head, reference, backend)


@pytest.mark.parametrize("family", ["gpt_oss", "gemma4_text", "qwen3_5_text", "mistral"])
def test_it_reads_the_residual_of_other_families(tmp_path, backend, family):
    # bfloat16 may decide a near tie between experts the other way, so a token takes all. Older
    # versions of transformers have a fixed swiglu_limit.
    overrides = {"num_experts_per_tok": 8, "swiglu_limit": 7.0} if family == "gpt_oss" else {}
    model = save_random_model(tmp_path, family, **overrides)
    head = add_eagle3(tmp_path)["mtp_weights"]
    reference = ReferenceHead(model, LAYER, random_tensors(LAYER, parts=2), (0, 1))
    assert_drafts_agree(tmp_path, head, reference, backend)


@pytest.mark.parametrize(
    ("layer", "layers", "widths"),
    [(LAYER, DEPTH + 1, [1]), (WINDOWED, DEPTH + 1, [1]), ({"head_dim": 32}, DEPTH, [1, 1])],
)
def test_a_head_joins_the_models_blocks_or_says_that_it_cannot(
    target, capsys, layer, layers, widths
):
    config = EngineConfig(model=str(target[0]), **add_eagle3(target[0], **layer))
    layout = resolve_spec(config, "cpu").kv_layout("float32")
    assert (layout.layers, layout.widths, layout.state_size) == (layers, widths, 128)
    assert ("blocks of its own" in capsys.readouterr().err) == (layers == DEPTH)


@pytest.mark.usefixtures("follower_pools")
@pytest.mark.parametrize(("ranks", "kv_heads"), [(2, 2), (4, 1)])
def test_several_ranks_draft_as_one_does(tmp_path, ranks, kv_heads):
    save_random_model(tmp_path, "llama")
    settings = THREADED | {"num_blocks": 400} | add_eagle3(tmp_path, num_key_value_heads=kv_heads)
    results, drafts = run(LLM(tmp_path, **settings | {"tensor_parallel_size": ranks}))
    assert_close(drafts, run(LLM(tmp_path, **settings))[1], TOLERANCE["cpu"])
    plain = LLM(tmp_path, **THREADED | {"tensor_parallel_size": ranks})
    assert results == plain.generate(PROMPTS, GREEDY)


def test_blocks_from_a_head_with_other_settings_are_foreign(target, tmp_path):
    def digest(**settings):
        head = save_eagle3(tmp_path, LAYER | REDUCED | settings, random_tensors(LAYER))
        config = EngineConfig(model=str(target[0]), mtp_weights=head, **EAGLE3)
        return resolve_spec(config, "cpu").digests().mtp_head

    assert digest() == digest(**{AUX_KEY: DEFAULT_LAYERS, "bos_token_id": 7})
    others = [{}, {AUX_KEY: [1, 4, 6]}, {"rope_theta": 9.0}, {"norm_before_residual": True}]
    assert len({digest(**settings) for settings in others}) == len(others)


OFFSETS = DRAFT_IDS - torch.arange(len(DRAFT_IDS))
QUERY = "midlayer.self_attn.q_proj.weight"
# Changes to config.json and to the tensors, and the error.
BAD_HEADS = [
    ({"target_hidden_size": 96}, {}, "hidden_size of 96, but the model's is 128"),
    ({"vocab_size": 400}, {}, "vocab_size of 400, but the model's is 331"),
    ({"num_hidden_layers": 2}, {}, "only a head of one layer"),
    ({"model_type": "kimi_k2"}, {}, "model_type 'kimi_k2' is not supported"),
    ({"speculators_model_type": "dflash"}, {}, "speculators_model_type.*'eagle3'"),
    ({"quantization_config": {"quant_method": "fp8"}}, {}, "a quantized head"),
    ({"partial_rotary_factor": 0.5}, {}, "partial_rotary_factor"),
    ({"layer_types": ["linear_attention"]}, {}, "layer type 'linear_attention'"),
    ({"eagle_config": {"use_aux_hidden_state": False}}, {}, "use_aux_hidden_state"),
    ({"eagle_config": {"parallel_draft_step": 4}}, {}, "parallel_draft_step"),
    ({"eagle_config": [1]}, {}, "eagle_config must be an object"),
    ({"norm_before_fc": True, "fc_norm": True}, {}, "both norm_before_fc and fc_norm"),
    ({AUX_KEY: [2, 16, 29]}, {}, r"is \[2, 16, 29\], which are not different layers among"),
    ({AUX_KEY: [2, 2, 3]}, {}, "not different layers"),
    ({"eagle_config": {AUX_KEY: [-1, 2, 3]}}, {}, "not different layers"),
    ({AUX_KEY: [1, 2, 3], "eagle_config": {AUX_KEY: [1, 2, 3]}}, {}, "keep the one"),
    ({AUX_KEY: [1, 2]}, {}, r"fc.weight has shape \[128, 384\].*\[128, 256\]"),
    ({"norm_before_fc": True}, {}, "lacks model.input_norm.weight"),
    ({}, {"input_norm.weight": torch.ones(384)}, "has input_norm.weight, but config.json"),
    ({}, {"mask_hidden": torch.ones(384)}, "has mask_hidden, but config.json"),
    ({}, {"midlayer.hidden_norm.weight": None}, "EAGLE 1 and 2 are not supported"),
    ({}, {QUERY: torch.ones(512, 128)}, r"q_proj.weight has shape \[512, 128\].*\[512, 256\]"),
    ({}, {QUERY: torch.full((512, 256), torch.nan)}, "q_proj.weight.*NaN"),
    ({}, {"lm_head.weight": None}, "lacks lm_head.weight"),
    ({}, {"d2t": None}, "needs a d2t"),
    ({}, {"d2t": OFFSETS.float()}, "has d2t, but config.json|needs a d2t"),
    ({}, {"d2t": DRAFT_IDS}, "must rise, and stay among the model's 331 tokens"),
    ({}, {"d2t": OFFSETS.flip(0) * 2}, "must rise"),
    ({}, {"d2t": torch.zeros_like(OFFSETS)}, "t2d marks other tokens"),
]


@pytest.mark.parametrize(("settings", "changes", "message"), BAD_HEADS)
def test_a_head_that_does_not_fit_is_refused(target, tmp_path, settings, changes, message):
    tensors = {name: x for name, x in (random_tensors(LAYER) | changes).items() if x is not None}
    save_eagle3(tmp_path, LAYER | REDUCED | settings, tensors)
    with pytest.raises(TandemError, match=message):
        LLM(target[0], mtp_weights=tmp_path, num_blocks=8, **EAGLE3)


def test_a_missing_head_and_a_model_that_cannot_have_one_are_refused(tiny_llama, tmp_path):
    def refusal(model, head, **settings):
        with pytest.raises(TandemError) as error:
            LLM(model, mtp_weights=head, **EAGLE3 | settings)
        return str(error.value)

    head = tmp_path / "head"
    assert "--speculative eagle3 needs --mtp-weights" in refusal(tiny_llama, None)
    assert "there is no such folder" in refusal(tiny_llama, head)
    assert "it has no config.json" in refusal(tiny_llama, tmp_path)
    save_eagle3(head, LAYER | REDUCED, random_tensors(LAYER))
    assert "the default is [-1, 1, 2], which are not" in refusal(tiny_llama, head)
    assert "use --speculative eagle3" in refusal(tiny_llama, head, speculative="mtp")
    assert "cannot generate alone" in refusal(head, None, speculative=None)
    save_random_model(tmp_path, "deepseek_v3")
    assert "a model with latent attention is not supported" in refusal(tmp_path, head)
    edit_json(head / "config.json", **{AUX_KEY: [0, 1, 2]}, num_attention_heads=6)
    ranks = {"tensor_parallel_size": 4, "device": "cpu"}  # a GPU would refuse the model's widths
    assert "divide the model's 6 attention" in refusal(tiny_llama, head, **ranks)
    (head / "model.safetensors").unlink()
    assert "has no .safetensors weights, and no pytorch_model.bin" in refusal(tiny_llama, head)


def test_accepted_drafts_are_mapped_to_the_models_tokens(target):
    """The bias decides both the head's choice and the model's, and d2t moves its token."""
    llm = LLM(target[0], num_blocks=16, **add_eagle3(target[0]))
    for token, accepted in ((300, (0, 0, 0)), (301, (10, 10, 10))):
        llm.generate([3, 4], SamplingParams(max_tokens=41, logit_bias={token: 100}))
        assert llm.draft_counts().accepted_by_position == accepted
