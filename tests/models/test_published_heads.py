"""The MTP heads that come in GLM's and Qwen's checkpoints, against transformers' own layers."""

import numpy as np
import pytest
import torch
from safetensors.numpy import save_file
from safetensors.torch import load_file

from tandem import LLM, TandemError
from tandem.models.loader.mtp_weights import HEAD_FILE, MtpWeights
from tandem.models.registry import read_architecture
from tests.engine.distributed.rank_cases import GREEDY, PROMPTS
from tests.helpers.agreement import TOLERANCE
from tests.helpers.quantized.checkpoint import edit_tensors, quantize_checkpoint
from tests.helpers.quantized.fp8 import Fp8Blocks
from tests.helpers.quantized.published import load_weights
from tests.helpers.tiny_models import save_random_model
from tests.models.loader.test_sharding import MTP, THREADED, follower_pools, run  # noqa: F401
from tests.models.test_mtp import MTP_SETTINGS, assert_close, collect_drafts

GLM = ("enorm", "hnorm", "eh_proj", "", "shared_head.norm")
QWEN = ("pre_fc_norm_embedding", "pre_fc_norm_hidden", "fc", "layers.0.", "norm")
ROOMY = {"num_blocks": 1024}  # a recurrent state takes many
ATTENTION = {"layer_types": ["full_attention"]}
# bfloat16 may decide a near tie between experts the other way, so a token takes all.
ALL_EXPERTS = {"num_experts_per_tok": 8}
# The head's prefix and names, and what makes a model's only layer like the head's.
HEADS = {
    "glm4_moe": ("model.layers.2.", GLM, {"first_k_dense_replace": 0}),
    "qwen3_next": ("mtp.", QWEN, ATTENTION),
    "qwen3_5_text": ("mtp.", QWEN, ATTENTION),
    "qwen3_5_moe_text": ("mtp.", QWEN, ATTENTION),
}


class ModelWithHead:
    """The head norms the next token's embedding and the last state, projects the two, and runs
    one layer and a final norm. A transformers model of one layer does the last two."""

    def __init__(self, folder, family, **overrides):
        prefix, (*inputs, block, final_norm), own = HEADS[family]
        self.target = save_random_model(folder, family, **overrides)
        settings = overrides | own | {"num_hidden_layers": 1}
        self.block = save_random_model(folder / "block", family, **settings)
        hidden, norm = self.target.config.hidden_size, self.block.model.norm
        self.inputs = [type(norm)(hidden, self.target.config.rms_norm_eps) for _ in range(2)]
        self.inputs.append(torch.nn.Linear(2 * hidden, hidden, bias=False))
        head = {f"{prefix}{final_norm}.weight": norm.weight.data}
        for name, module in zip(inputs, self.inputs, strict=True):
            noise = 0.3 * torch.randn_like(module.weight) if module.weight.ndim == 1 else 0
            module.weight.data = (module.weight.data + noise).bfloat16().float()
            head[f"{prefix}{name}.weight"] = module.weight.data
        tensors = load_file(folder / "block/model.safetensors")
        parts = {name: name.partition(".layers.0.")[2] for name in tensors}
        self.names = {name: prefix + block + part for name, part in parts.items() if part}
        edit_tensors(folder, head | {new: tensors[old] for old, new in self.names.items()})

    def quantize(self, folder, writer):
        load_weights(self.target, unpacked := quantize_checkpoint(folder, writer))
        tensors = load_file(unpacked / "model.safetensors")
        edit_tensors(folder / "block", {old: tensors[new] for old, new in self.names.items()})
        load_weights(self.block, folder / "block")

    @torch.no_grad()
    def logits(self, tokens, drafts):
        """After the tokens, the last `drafts` of which the head has drafted."""
        ids, known = torch.tensor([tokens]), len(tokens) - drafts
        embedding_norm, hidden_norm, projection = self.inputs
        states = self.target.model(ids[:, : known - 1]).last_hidden_state
        for end in range(known, len(tokens) + 1):
            embedded = self.target.model.embed_tokens(ids[:, 1:end])
            x = projection(torch.cat([embedding_norm(embedded), hidden_norm(states)], -1))
            out = self.block.model(inputs_embeds=x, position_ids=torch.arange(1, end)[None])
            states = torch.cat([states, out.last_hidden_state[:, -1:]], 1)
        return self.target.lm_head(states[0, -1]).numpy()


@pytest.mark.parametrize("family", HEADS)
def test_the_heads_logits_agree(tmp_path, backend, family):
    on_gpu = backend.device == "cuda"
    reference = ModelWithHead(tmp_path, family, **ALL_EXPERTS if on_gpu else {})
    seen = collect_drafts(tmp_path, **ROOMY)[::5]
    assert {drafts for _, drafts, _ in seen} == {0, 1, 2}
    expected = [reference.logits(*draft[:2]) for draft in seen]
    # A GPU's bound is wider: it holds for every logit, and later drafts build on earlier ones.
    assert_close([draft[2] for draft in seen], expected, TOLERANCE[backend.device] * (1 + on_gpu))


@pytest.mark.usefixtures("follower_pools")
def test_a_quantized_head_agrees_on_one_rank_and_two_and_changes_no_answer(tmp_path):
    sizes = {"moe_intermediate_size": 256, "shared_expert_intermediate_size": 256}
    reference = ModelWithHead(tmp_path, "qwen3_5_moe_text", **sizes)
    reference.quantize(tmp_path, Fp8Blocks())
    head = MtpWeights.open(tmp_path, read_architecture(tmp_path)).source
    assert head.weight("model.mtp.layers.0.mlp.experts.3.up_proj.weight").method.element == "fp8"
    seen = collect_drafts(tmp_path, device="cpu", **ROOMY)[::10]
    expected = [reference.logits(*draft[:2]) for draft in seen]
    assert_close([draft[2] for draft in seen], expected, TOLERANCE["cpu"])

    settings = THREADED | ROOMY | {"tensor_parallel_size": 2}
    results, drafts = run(LLM(tmp_path, **settings, **MTP))
    assert_close(drafts, run(LLM(tmp_path, **THREADED | ROOMY, **MTP))[1], TOLERANCE["cpu"])
    unused = LLM(tmp_path, **settings).generate(PROMPTS, GREEDY)
    assert [each.outputs for each in results] == [each.outputs for each in unused]


def test_a_checkpoint_saved_without_its_head_is_told_where_to_find_one(tmp_path):
    save_random_model(tmp_path, "qwen3_5_text")
    with pytest.raises(TandemError, match=r"has no MTP head.*the published checkpoint"):
        LLM(tmp_path, **MTP_SETTINGS)


def test_an_assistants_weights_alone_are_told_to_come_with_their_config(tiny_llama, tmp_path):
    save_file({"pre_projection.weight": np.zeros((64, 256), np.float32)}, tmp_path / HEAD_FILE)
    with pytest.raises(TandemError, match="is a Gemma 4 assistant; give --mtp-weights its folder"):
        LLM(tiny_llama, mtp_weights=tmp_path, **MTP_SETTINGS)
