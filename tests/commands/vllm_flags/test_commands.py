"""Command lines that were written for `vllm serve`."""

import random
import re
from collections import Counter
from pathlib import Path
from types import SimpleNamespace

import pytest
from typer.testing import CliRunner

from tandem.cli import app
from tandem.commands.vllm_flags import serve_command
from tandem.commands.vllm_flags.command_line import ARITIES, split_command_line
from tandem.commands.vllm_flags.rules import Accepted, Refused
from tandem.commands.vllm_flags.table import ALIASES, RULES, SHORT_NAMES
from tandem.core.config import ServeConfig
from tandem.core.errors import TandemError
from tandem.text.tool_calls.formats import TOOL_FORMATS

YARN = {"rope_type": "yarn", "factor": 4.0}
YARN_JSON = """'{"rope_type": "yarn", "factor": 4.0}'"""


@pytest.mark.parametrize(
    ("command", "settings"),
    [
        ("--model org/m -tp 4 -asc=2", {"tensor_parallel_size": 4, "api_server_count": 2}),
        ("--port=81 --model=org/m --max_num_seqs 8", {"port": 81, "max_num_seqs": 8}),
        ("org/m --tensor-parallel 2 --no_rebalance", {"tensor_parallel_size": 2, "rebalance": 0}),
        ("org/m --max-model-len 32k", {"max_model_len": 32000}),
        ("org/m --max-model-len 32K", {"max_model_len": 32768}),
        ("org/m --max-model-len 1M", {"max_model_len": 1 << 20}),
        ("org/m --max-num-batched-tokens 16.1k", {"max_num_batched_tokens": 16100}),
        ("org/m --max-model-len 9 --max-model-len -1", {}),
        ("org/m --max-model-len AUTO --device auto -q None", {}),
        ("org/m --no-enable-prefix-caching", {"enable_prefix_caching": False}),
        ("org/m --num-gpu-blocks-override 99 --seed 0", {"num_blocks": 99, "seed": 0}),
        ("org/m --tool-call-parser qwen3_xml", {"tool_call_parser": "qwen3_coder"}),
        ("org/m --load-format runai_streamer", {"load_format": "safetensors"}),
        ("org/m --kv-cache-dtype bfloat16 -q wint8", {"quantization": "wint8"}),
        ("org/m --kv-cache-dtype fp8_e4m3", {"kv_cache_dtype": "fp8"}),
        ("org/m -q awq_marlin", {"quantization": "awq_marlin"}),
        ("org/m --language-model-only", {"limit_mm_per_prompt": "image=0,video=0"}),
        (
            "org/m --limit-mm-per-prompt.video 0 --limit-mm-per-prompt.audio=0",
            {"limit_mm_per_prompt": "video=0"},
        ),
        ("org/m --allowed-media-domains a.test b.test", {"allowed_media_domains": "a.test,b.test"}),
        (
            """org/m --structured-outputs-config '{"reasoning_parser": "qwen3"}'""",
            {"reasoning_parser": "qwen3"},
        ),
        (
            """org/m --override-generation-config '{"top_k": 20}' --revision v1""",
            {"override_generation_config": {"top_k": 20}, "revision": "v1"},
        ),
        (
            f"""org/m --rope-scaling {YARN_JSON} --hf-overrides '{{"a": 1}}' --rope-theta 1e6""",
            {"hf_overrides": {"rope_scaling": YARN, "a": 1, "rope_theta": 1e6}},
        ),
        (
            "org/m --hf_overrides.rope_scaling.rope_type yarn --hf-overrides.rope_scaling.factor=4",
            {"hf_overrides": {"rope_scaling": YARN}},
        ),
        (
            "org/m --hf-overrides.n 8K --hf-overrides.names+ a,b --hf-overrides.names+ c",
            {"hf_overrides": {"n": 8192, "names": ["a", "b", "c"]}},
        ),
        (
            """org/m -sc '{"method": "ngram", "num_speculative_tokens": 3}'""",
            {"speculative": "ngram", "num_speculative_tokens": 3},
        ),
        (
            "org/m --speculative-config.method deepseek_mtp -sc.num_speculative_tokens 1",
            {"speculative": "mtp", "num_speculative_tokens": 1},
        ),
        ("org/m --spec-method ernie_mtp --spec-model org/m", {"speculative": "mtp"}),
        ("org/m --spec-method mtp --spec-model /", {"speculative": "mtp", "mtp_weights": "/"}),
        ("org/m -tp 2 -ep", {"tensor_parallel_size": 2, "enable_expert_parallel": True}),
        (
            "org/m -dp 8 --eplb-config.num_redundant_experts 32",
            {"data_parallel_size": 8, "num_redundant_experts": 32},
        ),
        (
            """org/m -sc '{"method": "eagle3", "model": "org/h", "num_speculative_tokens": 2}'""",
            {"speculative": "eagle3", "mtp_weights": "org/h", "num_speculative_tokens": 2},
        ),
        ("org/m -sc.model org/EAGLE3-m", {"speculative": "eagle3", "mtp_weights": "org/EAGLE3-m"}),
        ("org/m --speculative-model [ngram]", {"speculative": "ngram"}),
        (
            """org/m --lora-modules a=x=1 '{"name": "b", "path": "y"}' --max-lora-rank 64""",
            {"lora_modules": ("a=x=1", "b=y"), "max_lora_rank": 64},
        ),
        ("org/m --enable-lora --max-loras 2", {"enable_lora": True, "max_loras": 2}),
        ("org/m --no-enable-lora --enable-sleep-mode", {"enable_sleep_mode": True}),
    ],
)
def test_honoured_flags_give_our_settings_and_no_notice(serve, command, settings):
    assert serve(command) == ServeConfig(model="org/m", **settings)
    assert serve.stderr == ""


@pytest.mark.parametrize(
    "flags",
    [
        "--enable-prefix-caching --enable-auto-tool-choice --dtype auto --trust-remote-code",
        "-O3 --enforce-eager --no-enable-chunked-prefill --swap-space 16 --disable-log-requests",
        "--guided-decoding-backend xgrammar --enable-reasoning --max-seq-len-to-capture 8192",
        "--task generate -pp 1 --max-cpu-loras 4 --cpu-offload-gb 0.0 --max-logprobs 5",
        "--enable-eplb --all2all-backend deepep_low_latency --enable-dbo -dpb ray",
        "--cudagraph-capture-sizes 1 2 4 --distributed-executor-backend mp --hf-token",
        "--exclude-tools-when-tool-choice-none --mm-processor-kwargs {} --max-log-len 100",
    ],
)
def test_flags_with_no_effect_are_all_named_in_one_notice(serve, flags):
    assert serve(f"m {flags}") == ServeConfig(model="m")
    [notice] = serve.stderr.splitlines()
    assert all(word in notice for word in flags.split() if word.startswith("-"))


@pytest.mark.parametrize("flags", ["-O3", "-O 2", "-O=1", "-O.level=3", "-cc.mode 3", "-cc 3"])
def test_each_way_to_tune_the_compiler_is_accepted_before_the_model(serve, flags):
    assert serve(f"{flags} --trust-remote-code m") == ServeConfig(model="m")
    assert "--trust-remote-code (no code" in serve.stderr


def test_more_drafts_than_our_limit_are_lowered_and_it_is_said(serve):
    config = serve(
        """m -sc '{"model": "ngram", "num_speculative_tokens": 5, "prompt_lookup_max": 4}'"""
    )
    assert (config.speculative, config.num_speculative_tokens) == ("ngram", 4)
    assert "lowered from 5" in serve.stderr and "prompt_lookup_max of -sc" in serve.stderr


def test_profiling_sizes_of_media_are_accepted_and_their_counts_honoured(serve):
    config = serve("""m --limit-mm-per-prompt '{"image": 2, "video": {"count": 1, "width": 9}}'""")
    assert config.media_counts == {"image": 2, "video": 1}
    assert "video sizes" in serve.stderr


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("-pp 2", "-pp '2' cannot be used: .*-tp"),
        ("-dp 8 -dpl 4", "-dpl '4' cannot be used: .*--address"),
        ("--enable-elastic-ep", "--enable-elastic-ep cannot be used: .*--max-actors"),
        ("--lora-target-modules a b --enable-lora-bias", "modules, --enable-lora-bias .*merge"),
        ("--lora-modules a=x a=y", "--lora-modules .*'a' is repeated"),
        ("--lora-modules x", "--lora-modules .*NAME=PATH"),
        ("--lora-modules m=x", "--lora-modules .*the model's own name"),
        ("-q gguf", "-q 'gguf' cannot be used: Tandem has wint8, wint4, fp8"),
        ("--kv-cache-dtype fp8_e5m2", "'fp8_e5m2' cannot be used: Tandem has auto, int8, fp8"),
        ("--tool-call-parser pythonic", "'pythonic' cannot be used: Tandem has hermes"),
        ("--dtype int8", "--dtype 'int8' cannot be used: .*bfloat16"),
        ("--dtype float32", "--dtype 'float32' cannot be used: .*--device cpu"),
        ("--task embed", "--task 'embed' cannot be used: .*embeddings"),
        ("--runner=pooling", "--runner 'pooling' cannot be used"),
        ("--max-logprobs -1", "--max-logprobs '-1' cannot be used: .*20"),
        ("--ssl-certfile c.pem", "--ssl-certfile cannot be used: .*TLS proxy"),
        ("--middleware a.B --middleware c.D", "--middleware cannot be used"),
        ("--disable-fastapi-docs", "--disable-fastapi-docs cannot be used"),
        ("--allow-credentials", "--allow-credentials cannot be used"),
        ("--max-log-len 9 --enable-log-requests", "--max-log-len '9' cannot .*whole prompts"),
        ("--no-exclude-tools-when-tool-choice-none", "none cannot be used"),
        ("--default-chat-template-kwargs.enable_thinking false", "kwargs cannot be used: send"),
        ("-sc.method eagle -sc.model org/head", "method of -sc 'eagle' cannot be used: .*ngram"),
        ("-sc.model org/small", "model of -sc 'org/small' cannot be used"),
        ("-sc.num_speculative_tokens 2", "-sc .* the method must be"),
        ("-sc.method mtp -sc.model org/head", "'org/head' cannot be used: .*download it"),
        ("-sc.method ngram -sc.novel 1", "novel of -sc cannot be used"),
        ("-sc.method ngram -sc.num_speculative_tokens 0", "tokens of -sc is invalid"),
        ("-sc.method ngram --speculative mtp", "-sc cannot be used: it contradicts --speculative"),
        ("-sc {method:ngram}", "-sc is invalid: it is not valid JSON"),
        ("-sc [1]", "-sc is invalid: it must be a JSON object"),
        ("--rope-scaling {yarn}", "--rope-scaling is invalid: it is not valid JSON"),
        ("--structured-outputs-config.disable_any_whitespace true", "whitespace of --struct"),
        ("--limit-mm-per-prompt.audio 1", "audio of --limit-mm-per-prompt cannot be used"),
        ("--max-model-len 1.5K", "--max-model-len is invalid: .*got '1.5K'"),
        ("--max-model-len -2", "--max-model-len is invalid: .*greater than"),
        ("--no-enable-prefix-caching --kv-offloading-size 4", "size is invalid: .*cached prefixes"),
        ("--swap-space --enforce-eager", "--swap-space needs a value"),
        pytest.param(f"-sc{'.a' * 3000} 1", "more than 32 keys", id="deep"),
        ("--model other", "MODEL is 'm' but --model is 'other'"),
    ],
)
def test_a_refusal_names_the_flag_and_what_to_do(serve, flags, message):
    [line] = serve.error(f"m {flags}").splitlines()
    assert re.search(message, line), line


@pytest.mark.parametrize("name", TOOL_FORMATS)
def test_each_tool_format_can_be_chosen(serve, name):
    assert serve(f"m --tool-call-parser {name}").tool_call_parser == name


def test_float32_is_what_the_cpu_does_anyway(serve):
    assert serve("m --dtype float32 --device cpu") == ServeConfig(model="m", device="cpu")
    assert serve("m --dtype half") == ServeConfig(model="m")


def test_one_error_has_all_that_is_wrong(serve):
    flags = "-pp 2 -q gguf --ssl-keyfile k --ssl-certfile c --max-model-len big --block-size 3"
    lines = serve.error(f"m {flags} --enforce-eager").splitlines()[1:]
    starts = ["-pp", "-q", "--ssl-keyfile,", "--max-model-len", "--block-size"]
    assert [line.split()[0] for line in lines] == starts


@pytest.mark.parametrize(
    "flags", ["--api-key hush1 hush2", "--hf-token hush", "--api-key 'hush 1'", "--uds hush"]
)
def test_a_refusal_shows_no_secret(serve, flags):
    message = serve.error(f"m {flags}")
    assert message.startswith(flags.split()[0]) and "hush" not in message


@pytest.mark.parametrize(
    ("command", "names"),
    [
        ("org/m", ("org/m",)),
        ("org/m --served-model-name a b org/c a --port 1", ("a", "b", "org/c")),
        ("org/m --served-model-name 'a, b c'", ("a, b c",)),
        ("""org/m --served-model-name '["a"]'""", ('["a"]',)),
        ("--served-model-name a b --model org/m", ("a", "b")),
        ("--served-model-name a org/m", ("a",)),
        ("--served-model-name a org/m --allowed-origins http://a.test http://b.test", ("a",)),
        ("--served-model-name -a -- org/m", ("-a",)),
    ],
)
def test_several_names_are_told_from_the_model(serve, command, names):
    config = serve(command)
    assert (config.model, config.served_model_names) == ("org/m", names)


def test_the_model_may_follow_the_key(serve):
    assert serve("--api-key -k=1 m") == ServeConfig(model="m", api_key="-k=1")


def test_a_chat_template_is_a_file_or_its_text(serve, tmp_path):
    text = "{% if a == b %}https://x//{{ messages }}/{% endif %}/"
    assert serve(f"m --chat-template '{text}'").read_chat_template() == text
    (path := tmp_path / "{{odd}}.jinja").write_text(text)
    assert serve(f"m --chat-template {path}").read_chat_template() == text
    assert serve("m --chat-template ~/a.jinja").chat_template == Path.home() / "a.jinja"


def test_a_seed_that_cannot_be_kept_is_noticed(serve):
    serve("m --seed 1 --api-server-count 2")
    assert "--seed (with several ingress replicas" in serve.stderr


def test_a_sleep_that_cannot_be_quick_is_noticed(serve):
    assert not serve("m --enable-sleep-mode --kv-transport mooncake-tcp").has_quick_sleep
    assert "--enable-sleep-mode (under Mooncake" in serve.stderr


def test_help_has_only_our_flags():
    text = CliRunner().invoke(app, ["serve", "--help=all"], env={"COLUMNS": "200"}).stdout
    assert "--hf-overrides" in text and "--no-enable-prefix-caching" in text
    assert "--enforce-eager" not in text and "--max-cpu-loras" not in text


def test_the_table_leads_only_to_known_names_and_hides_none_of_our_settings():
    targets = [name.replace("-", "_") for name in SHORT_NAMES.values()] + [*ALIASES.values()]
    assert all(target.partition(".")[0] in ARITIES for target in targets)
    without_effect = {n for n, r in RULES.items() if isinstance(r, Accepted | Refused)}
    assert not (without_effect | set(ALIASES)) & set(ServeConfig.model_fields)


def test_any_value_of_any_flag_gives_settings_or_a_message():
    rng, outcomes = random.Random(0), Counter()
    values = ["", "1", "-1", "9" * 5000, "auto", "mtp", "{", "[1]", "null", "NaN", "\udc80", "a,b"]
    values += ['{"method": [1], "image": {"count": []}}', '{"method": "mtp", "model": {}}']
    suffixes = ["", "", "", ".", "+", ".method", ".a.b", ".a+", ".num_speculative_tokens"]
    names = [name for name, rule in RULES.items() if not isinstance(rule, Accepted | Refused)]
    names += [*ALIASES, "hf_overrides", "dtype", "enable_lora", "no_enable_lora", "swap_space"]
    for _ in range(3000):
        name = rng.choice(names)
        words = [f"--{name}{rng.choice(suffixes)}={rng.choice(values)}" for _ in range(2)]
        try:
            flags = split_command_line(words[rng.randrange(2) :]).flags
            context = SimpleNamespace(meta={serve_command.__name__: flags})
            outcomes[type(serve_command.read_serve_config(context, None, {"model": "m"}))] += 1
        except TandemError:
            outcomes[TandemError] += 1
    assert outcomes[ServeConfig] > 100 and outcomes[TandemError] > 100
