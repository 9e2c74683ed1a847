"""The fingerprint changes when KV blocks would differ, and only then.

Two tests compare with records, because actors of two versions must agree with each other.
"""

import hashlib
import json
import shutil
from dataclasses import dataclass, field, fields, replace

import pytest

from tandem import SamplingParams
from tandem.core.request import RequestLimits
from tandem.models.architecture import Architecture
from tandem.models.loader.config_compare import architecture_digest
from tandem.models.registry import read_architecture
from tandem.ops import build
from tests.engine.simulation import make_engine, run_alone
from tests.helpers.pangu_reference import CONFIG as PANGU
from tests.helpers.tiny_models import EXPERTS, VOCAB, edit_json

LLAMA = {
    "model_type": "llama",
    "vocab_size": VOCAB,
    "hidden_size": 128,
    "intermediate_size": 200,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 64,
}
MODELS = {
    "llama": (LLAMA, {"speculative": "mtp"}),
    "ernie": (LLAMA | {"model_type": "ernie4_5"}, {"kv_cache_dtype": "int8"}),
    "experts": (
        LLAMA | EXPERTS["qwen3_moe"] | {"model_type": "qwen3_moe"},
        {"quantization": "wint4"},
    ),
    "latents": (PANGU, {}),
}
MODEL_CONFIGS = {
    "llama": "9442bf124af92128",
    "ernie": "730b2ebce9fe49bb",
    "experts": "b32441af20506f2a",
    "latents": "bde84d06c54db31a",
}
# By Fingerprint.kernels. If the arithmetic has changed, raise NUMERICS_VERSION and record anew.
BITS = {
    "v4-x86_64-generic-deterministic": {
        "llama": "49563bb80d49",
        "ernie": "534670288574",
        "experts": "5963fbb4e41b",
        "latents": "d6f38f2b97db",
    },
    "v4-cuda-sm_80-deterministic": {
        "llama": "3a99d469893b",
        "ernie": "261433890f87",
        "experts": "c781d49c83b9",
        "latents": "ce2a8e497beb",
    },
    "v4-cuda-sm_90-deterministic": {
        "llama": "3a99d469893b",
        "ernie": "429228585eda",
        "experts": "c781d49c83b9",
        "latents": "15e4a4aab446",
    },
}


def save_config(folder, config):
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def digest_of(folder, config):
    return architecture_digest(read_architecture(save_config(folder, config)))


def computed_bits(engine):
    """A hash of the cached blocks and the answer of one request."""
    params = SamplingParams(temperature=0, max_tokens=8)
    request = RequestLimits(VOCAB, frozenset(), 99, 99).make_request(range(3, 33), params)
    [answer] = run_alone(engine, [request])
    blocks = engine.pool.read(list(engine.scheduler.pool._by_hash.values()))
    return hashlib.sha256(blocks.tobytes() + json.dumps(answer).encode()).hexdigest()[:12]


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_the_arithmetic_changes_only_with_its_version(tmp_path, monkeypatch, device):
    """Every x86 machine runs the portable build, and dummy weights are the same everywhere."""
    monkeypatch.setenv("TANDEM_CPU_FLAGS", "-march=x86-64")
    common = {"load_format": "dummy", "num_blocks": 8, "max_num_seqs": 1, "deterministic": True}
    got = {}
    for name, (config, settings) in MODELS.items():
        folder = save_config(tmp_path / name, config)
        engine = make_engine(folder, device=device, **common, **settings)
        got[name] = computed_bits(engine)
    kernels = engine.fingerprint.kernels
    assert got == BITS.get(kernels), f"record for {kernels}: {got}"


def test_the_hash_of_a_model_stays_what_earlier_versions_computed(tmp_path):
    got = {name: digest_of(tmp_path, config) for name, (config, _) in MODELS.items()}
    assert got == MODEL_CONFIGS


def test_a_new_field_changes_the_hash_only_if_a_model_uses_it(tiny_llama):
    @dataclass(frozen=True, repr=False)
    class Later(Architecture):
        window: int | None = None
        sinks: tuple[int, ...] = field(default=())

    now = read_architecture(tiny_llama)
    later = Later(**{f.name: getattr(now, f.name) for f in fields(now)})
    assert architecture_digest(later) == architecture_digest(now)
    assert architecture_digest(replace(later, window=0)) != architecture_digest(now)


def test_the_hash_follows_the_arithmetic_and_not_the_wording(tmp_path):
    same = [
        {},
        {"max_position_embeddings": 9999, "pad_token_id": 3},
        {"rope_theta": 10000, "rms_norm_eps": 1e-6, "attention_bias": False},
        {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4}},
    ]
    assert len({digest_of(tmp_path, LLAMA | change) for change in same}) == 1
    theta = ({"rope_theta": 5e5}, {"rope_parameters": {"rope_theta": 5e5}})
    assert len({digest_of(tmp_path, LLAMA | change) for change in theta}) == 1
    moe = MODELS["experts"][0]
    yarn = {"rope_scaling": {"rope_type": "yarn", "factor": 2}}
    different = [
        {},
        theta[0],
        {"rms_norm_eps": 1e-5},
        {"attention_bias": True},
        {"model_type": "qwen3"},
        {"model_type": "ernie4_5"},
        {"rope_scaling": {"rope_type": "linear", "factor": 2}},
        yarn,
        yarn | {"max_position_embeddings": 9999},
        moe,
        moe | {"num_experts_per_tok": 2},
        moe | {"norm_topk_prob": True},
    ]
    assert len({digest_of(tmp_path, LLAMA | change) for change in different}) == len(different)


def test_an_edit_of_the_sources_keeps_it_and_other_arithmetic_does_not(
    tiny_llama, tmp_path, monkeypatch
):
    def fingerprint(folder=tiny_llama, **settings):
        return make_engine(folder, **{"num_blocks": 4} | settings).fingerprint

    first, library = fingerprint(), build.build(build.Target.cpu())
    assert fingerprint(num_blocks=9, max_num_seqs=3, speculative="ngram", num_threads=2) == first
    assert fingerprint(quantization="wint8") == replace(first, quantization="wint8")
    for dtype in ("int8", "fp8"):  # whose blocks have the same size
        assert fingerprint(kv_cache_dtype=dtype) == replace(first, kv_dtype=dtype)
    edit_json(shutil.copytree(tiny_llama, tmp_path / "eps") / "config.json", rms_norm_eps=0.1)
    assert fingerprint(tmp_path / "eps").model_config != first.model_config
    with monkeypatch.context() as patch:
        patch.setenv("TANDEM_CPU_FLAGS", "-march=x86-64")
        assert fingerprint().kernels != first.kernels

    # A comment changes the build's key, but not its code.
    monkeypatch.setattr(build, "SOURCES", shutil.copytree(build.SOURCES, tmp_path / "csrc"))
    monkeypatch.setenv("TANDEM_CACHE_DIR", str(tmp_path))
    with (tmp_path / "csrc/batch.h").open("a") as header:
        header.write("// A comment.\n")
    assert shutil.copy(library, build.locate(build.Target.cpu())).name != library.name
    assert fingerprint() == first
