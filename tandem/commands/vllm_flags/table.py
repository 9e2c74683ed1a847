"""What becomes of each flag of vLLM 0.26, and of older ones that commands still have.

A flag that Tandem has too, with the same values, is not here. In the lists of words:

    name     a switch; a refused one passes when it is off, and one written no-name when it is on
    name=    takes a value; after a refused one comes the pattern of the values that pass
    name+=   takes several values
    name?=   may have a value, which is never shown
"""

import re
from collections.abc import Callable, Iterator, Mapping

from tandem.commands.vllm_flags.flag import Flag
from tandem.commands.vllm_flags.rules import (
    Accepted,
    Arity,
    Choice,
    MediaLimits,
    OnByDefault,
    OneKey,
    Refused,
    Rule,
    Section,
    Sets,
    Size,
    Values,
)
from tandem.commands.vllm_flags.speculative_config import SpeculativeConfig
from tandem.core.config import ServeConfig

SHORT_NAMES = dict(
    word.split("=")
    for word in """
    -q=quantization -tp=tensor-parallel-size -pp=pipeline-parallel-size -n=nnodes -r=node-rank
    -dcp=decode-context-parallel-size -pcp=prefill-context-parallel-size -dp=data-parallel-size
    -dpn=data-parallel-rank -dpr=data-parallel-start-rank -dpl=data-parallel-size-local
    -dpa=data-parallel-address -dpp=data-parallel-rpc-port -dpb=data-parallel-backend
    -dph=data-parallel-hybrid-lb -dpe=data-parallel-external-lb -ep=enable-expert-parallel
    -dpm=data-parallel-multi-port-external-lb -sc=speculative-config -dc=diffusion-config
    -cc=compilation-config -ac=attention-config -asc=api-server-count -O=optimization-level
    """.split()  # noqa: SIM905
)

# Flags that are another name for a setting, or for a member of one.
ALIASES = {
    "num_gpu_blocks_override": "num_blocks",
    "rope_scaling": "hf_overrides.rope_scaling",
    "rope_theta": "hf_overrides.rope_theta",
    "spec_method": "speculative_config.method",
    "spec_model": "speculative_config.model",
    "spec_tokens": "speculative_config.num_speculative_tokens",
    "speculative_model": "speculative_config.model",
}

_PRECISION = "a GPU computes in bfloat16, and the CPU in float32"

# By the note that goes with them.
_ACCEPTED = {
    "no code from the model's folder runs": "trust-remote-code code-revision=",
    "a GPU still uses CUDA graphs": "enforce-eager",
    "see --kv-offloading-size": "swap-space=",
    "experts are placed at a start or a wake-up": "enable-eplb",
    "see --kv-cache-ratio": "watermark=",
    "every loaded adapter stays in host memory": "max-cpu-loras=",
    "adapters are held in bfloat16": "lora-dtype=",
    "llguidance enforces every grammar": "guided-decoding-backend=",
    "": """
    enable-auto-tool-choice enable-reasoning enable-cumem-allocator
    enable-prompt-tokens-details enable-request-id-headers enable-offline-docs
    allow-deprecated-quantization fail-on-environ-validation guided-decoding-disable-fallback

    safetensors-load-strategy= safetensors-prefetch-num-threads= safetensors-prefetch-block-size=
    model-loader-extra-config= ignore-patterns+= use-tqdm-on-load pt-load-map-location=
    max-parallel-loading-workers= renderer-num-workers= tokenizer-pool-size= tokenizer-pool-type=
    tokenizer-pool-extra-config= disable-frontend-multiprocessing

    optimization-level= compilation-config= performance-mode= cudagraph-capture-sizes+=
    max-cudagraph-capture-size= cuda-graph-sizes+= max-seq-len-to-capture= kernel-config=
    max-context-len-to-capture= attention-backend= attention-config= disable-cascade-attn
    moe-backend= linear-backend= ir-op-priority= enable-flashinfer-autotune gdn-prefill-backend=
    enable-bf16x3-router-gemm enable-flash-late-interaction fully-sharded-loras
    specialize-active-lora lora-extra-vocab-size=

    enable-chunked-prefill max-num-partial-prefills= max-long-partial-prefills= async-scheduling
    long-prefill-token-threshold= max-num-scheduled-tokens= disable-chunked-mm-input
    scheduler-reserve-full-isl prefill-schedule-interval= stream-interval= num-scheduler-steps=
    multi-step-stream-outputs scheduler-delay-factor= preemption-mode= disable-async-output-proc
    use-v2-block-manager num-lookahead-slots= ngram-prompt-lookup-max= ngram-prompt-lookup-min=
    speculative-draft-tensor-parallel-size= speculative-disable-by-batch-size=

    prefix-caching-hash-algo= prefix-match-unit= calculate-kv-scales kv-sharing-fast-prefill
    disable-hybrid-kv-cache-manager mamba-backend= mamba-block-size= mamba-cache-dtype=
    mamba-ssm-cache-dtype= mamba-cache-mode= mamba-cache-philox-rounds=
    enable-mamba-cache-stochastic-rounding

    disable-custom-all-reduce numa-bind numa-bind-nodes+= numa-bind-cpus+= master-addr= master-port=
    distributed-timeout-seconds= cpu-distributed-timeout-seconds= worker-use-ray engine-use-ray
    dcp-comm-backend= dcp-kv-cache-interleave-size= cp-kv-cache-interleave-size=
    data-parallel-backend= disable-nccl-for-dp-synchronization enable-ep-weight-filter
    expert-placement-strategy= all2all-backend= enable-dbo ubatch-size= dbo-decode-token-threshold=
    dbo-prefill-token-threshold=

    mm-processor-cache-gb= mm-processor-cache-type= mm-shm-cache-max-object-size-mb= mm-tensor-ipc=
    disable-mm-preprocessor-cache mm-encoder-tp-mode= mm-encoder-attn-backend= skip-mm-profiling
    mm-ipc-gpu-memory-gb=

    disable-log-stats aggregate-engine-logging enable-logging-iteration-details log-error-stack
    uvicorn-log-level= disable-uvicorn-access-log disable-access-log-for-endpoints= max-log-len=
    log-config-file= enable-log-deltas jit-monitor-mode= jit-monitor-verbose kv-cache-metrics
    kv-cache-metrics-sample= cudagraph-metrics enable-mfu-metrics collect-detailed-traces+=
    show-hidden-metrics-for-version=
    """,
}

# By the reason, which has the nearest thing that Tandem offers.
_REFUSED = {
    "Tandem only generates text: it has no embeddings, reranking, scoring or classification": """
    runner=auto|generate task=auto|generate convert=auto|none pooler-config= override-pooler-config=
    """,
    "Tandem serves only the model families of docs/models.md": "diffusion-config=",
    "Tandem applies all of a LoRA adapter, to attention and dense layers; merge any other kind": """
    lora-target-modules+= default-mm-loras= enable-tower-connector-lora enable-lora-bias
    enable-mixed-moe-lora-format enable-moe-shared-loras long-lora-scaling-factors=
    qlora-adapter-name-or-path=
    enable-prompt-adapter prompt-adapters+= max-prompt-adapters= max-prompt-adapter-token=
    """,
    "Tandem has no pipeline or context parallelism; split the model with -tp": """
    pipeline-parallel-size=1 decode-context-parallel-size=1 prefill-context-parallel-size=1
    """,
    "one command runs all nodes; start Ray on them, and give --address": """
    nnodes=1 node-rank=0 headless distributed-executor-backend=mp|ray|uni
    data-parallel-size-local=1 data-parallel-rank= data-parallel-start-rank= data-parallel-address=
    data-parallel-rpc-port=
    """,
    "Tandem's router sends each request straight to an attention group": """
    data-parallel-hybrid-lb data-parallel-external-lb data-parallel-multi-port-external-lb
    data-parallel-supervisor-port= dp-supervisor-probe-interval-s= dp-supervisor-probe-timeout-s=
    dp-supervisor-probe-failure-threshold=
    """,
    "an actor keeps its ranks; --max-actors lets whole actors come and go": "enable-elastic-ep",
    "Tandem moves KV blocks itself; give --prefill and --decode, or --kv-offloading-size": """
    kv-transfer-config= ec-transfer-config= kv-offloading-backend=native mm-encoder-only tokens-only
    """,
    "Tandem publishes no KV events; its own router follows the caches": "kv-events-config=",
    "give new weights with /sleep and /wake_up": "weight-transfer-config=",
    "choose the GPUs with CUDA_VISIBLE_DEVICES": "device-ids=",
    "size the KV cache with --num-blocks or --gpu-memory-utilization": "kv-cache-memory-bytes=",
    "the weights stay on the device; to make them fit, give --quantization wint8 or -tp": r"""
    cpu-offload-gb=0(\.0*)? cpu-offload-params+= offload-backend=auto offload-group-size=0
    offload-num-in-group= offload-prefetch-step= offload-params+=
    """,
    "Tandem reads a checkpoint's own format, and has --quantization and --kv-cache-dtype": """
    quantization-config= quantization-param-path= kv-cache-dtype-skip-layers+=
    mm-encoder-attn-dtype= mm-encoder-fp8-scale-path= mm-encoder-fp8-scale-save-path=
    mm-encoder-fp8-scale-save-margin=
    """,
    f"{_PRECISION}; leave it out": "override-attention-dtype=",
    "Tandem has one sampler, whose precision is fixed; leave it out": "use-fp64-gumbel",
    "Tandem reads Hugging Face's config.json and tokenizer; see --hf-overrides and --tokenizer": """
    config-format=auto|hf tokenizer-mode=auto|hf|slow hf-config-path= skip-tokenizer-init
    disable-sliding-window
    """,
    "put the token in the variable HF_TOKEN": "hf-token?=true",
    "Tandem runs no plugins or classes of yours": """
    model-impl=auto|vllm|transformers model-class-overrides= worker-cls=auto worker-extension-cls=
    scheduler-cls= io-processor-plugin= additional-config= override-neuron-config=
    """,
    "Tandem runs no logits processors; requests have logit_bias, bad_words and grammars": """
    logits-processors+= logits-processor-pattern=
    """,
    "Tandem has only its own --tool-call-parser and --reasoning-parser": """
    tool-parser-plugin= reasoning-parser-plugin= reasoning-config=
    """,
    "Tandem runs no tools itself; the client must": "tool-server=",
    "tool_choice none always leaves the tools out": "no-exclude-tools-when-tool-choice-none",
    "send chat_template_kwargs in requests, or set them in a --chat-template": """
    default-chat-template-kwargs=
    """,
    "only the server's template shapes a chat; change it with --chat-template": """
    trust-request-chat-template chat-template-content-format=auto response-role=assistant
    interleave-mm-strings
    """,
    "send mm_processor_kwargs in requests; see docs/images.md": r"""
    mm-processor-kwargs= media-io-kwargs= video-pruning-rate=0(\.0*)?
    """,
    "a prompt is text, token ids, images and video": "enable-prompt-embeds enable-mm-embeds",
    "logprobs are raw, and a request gets up to 20 a token": """
    logprobs-mode=raw_logprobs max-logprobs=1?[0-9]|20
    """,
    "send return_tokens_as_token_ids in requests": "return-tokens-as-token-ids",
    "send stream_options with include_usage in requests": "enable-force-include-usage",
    "only a request's schema shapes its JSON; see docs/structured-output.md": """
    guided-decoding-disable-any-whitespace guided-decoding-disable-additional-properties
    """,
    "Tandem has no such route or field; see docs/api.md": """
    grpc enable-tokenizer-info-endpoint enable-return-routed-experts fingerprint-value=
    fingerprint-mode=none
    """,
    "see /metrics, /cluster and --otlp-traces-endpoint": """
    enable-server-load-tracking enable-per-request-metrics profiler-config= ray-workers-use-nsight
    enable-layerwise-nvtx-tracing
    """,
    "Tandem logs no outputs; --enable-log-requests logs the requests": "enable-log-outputs",
    "Tandem speaks plain HTTP; put a TLS proxy in front of it": """
    ssl-keyfile= ssl-certfile= ssl-ca-certs= ssl-cert-reqs=0 ssl-ciphers= enable-ssl-refresh
    """,
    "Tandem listens on --host and --port, at the root path; put a reverse proxy in front of it": """
    uds= root-path=/
    """,
    "Tandem runs no middleware; it has --api-key, and a gateway can do the rest": "middleware=",
    "of CORS, only --allowed-origins can be set; a page sends its key in a header": r"""
    allow-credentials allowed-methods=\*|\["\*"\] allowed-headers=\*|\["\*"\]
    """,
    "/docs is always served; --api-key guards it": "disable-fastapi-docs",
    "the limits on headers are fixed; see docs/running.md": """
    h11-max-incomplete-event-size= h11-max-header-count=
    """,
}

# Flags that the lists let pass, but not beside certain settings: the test, and the reason.
CONFLICTS: dict[str, tuple[Callable[[Flag, ServeConfig], bool], str]] = {
    "dtype": (
        lambda flag, config: flag.text in ("float32", "float") and config.device != "cpu",
        "Tandem computes in float32 only with --device cpu; leave it out for bfloat16 on a GPU",
    ),
    "max_log_len": (
        lambda flag, config: not flag.is_empty and config.enable_log_requests,
        "--enable-log-requests logs whole prompts; leave out one of the two",
    ),
}

_ARITIES = {"": Arity.SWITCH, "=": Arity.ONE, "+=": Arity.SEVERAL, "?=": Arity.OPTIONAL}


def _words(lists: Mapping[str, str]) -> Iterator[tuple[str, str, Arity, str]]:
    """For each flag: its name, its list's text, its arity, and the pattern of values that pass."""
    for text, words in lists.items():
        for no, name, sign, pattern in re.findall(r"(no-)?([\w-]+)([+?]?=)?(\S*)", words):
            passing = pattern if sign else "true" if no else "false"
            yield name.replace("-", "_"), text, _ARITIES[sign], passing


def _rules(accepted: Mapping[str, str], refused: Mapping[str, str]) -> dict[str, Rule]:
    return {
        **{name: Accepted(note, arity=arity) for name, note, arity, _ in _words(accepted)},
        **{name: Refused(why, ok, arity=arity) for name, why, arity, ok in _words(refused)},
    }


_SPECULATIVE_KEYS = _rules(
    accepted={
        "": """
        prompt_lookup_max= prompt_lookup_min= draft_tensor_parallel_size= enforce_eager=
        moe_backend= attention_backend= max_model_len= code_revision= disable_padded_drafter_batch=
        use_local_argmax_reduction= num_speculative_tokens_per_batch_size= disable_by_batch_size=
        draft_sample_method= quantization= kv_cache_dtype=
        """
    },
    refused={
        "a draft passes only if the model samples it too": "rejection_sample_method=standard|block"
    },
)
_STRUCTURED_OUTPUTS_KEYS = {"reasoning_parser": Rule()} | _rules(
    accepted={"llguidance enforces every grammar": "backend= disable_fallback"},
    refused={
        "only a request's schema shapes its JSON, and only after any reasoning": """
        disable_any_whitespace disable_additional_properties enable_in_reasoning
        """
    },
)
_EPLB_KEYS = {"num_redundant_experts": Rule()} | _rules(
    accepted={
        "": """
        window_size= step_interval= log_balancedness log_balancedness_interval= use_async policy=
        communicator=
        """
    },
    refused={},
)
_FASTER_LOADERS = ("fastsafetensors", "instanttensor", "runai_streamer")

RULES: dict[str, Rule] = _rules(_ACCEPTED, _REFUSED) | {
    "model": Rule(),
    "served_model_name": Values(arity=Arity.SEVERAL),
    "lora_modules": Values(arity=Arity.SEVERAL),
    "allowed_origins": Values(arity=Arity.SEVERAL),
    "allowed_media_domains": Values(arity=Arity.SEVERAL),
    "api_key": OneKey(arity=Arity.SEVERAL),
    "max_model_len": Size(automatic=("-1", "auto")),
    "max_num_batched_tokens": Size(),
    "enable_prefix_caching": OnByDefault(arity=Arity.SWITCH),
    "disable_log_requests": Sets("enable_log_requests", False, arity=Arity.SWITCH),
    "language_model_only": Sets("limit_mm_per_prompt", "image=0,video=0", arity=Arity.SWITCH),
    "limit_mm_per_prompt": MediaLimits(),
    "speculative_config": SpeculativeConfig(_SPECULATIVE_KEYS),
    "structured_outputs_config": Section(_STRUCTURED_OUTPUTS_KEYS),
    "eplb_config": Section(_EPLB_KEYS),
    "dtype": Refused(
        f"{_PRECISION}; leave it out", "auto|bfloat16|float16|half|float32|float", _PRECISION
    ),
    "device": Choice(synonyms={"auto": None}),
    "quantization": Choice("; a quantized checkpoint needs no flag", {"None": None}),
    "kv_cache_dtype": Choice(
        "; fp8 is E4M3, with a scale per token and head", {"bfloat16": "auto", "fp8_e4m3": "fp8"}
    ),
    "load_format": Choice(synonyms={"hf": "auto"} | dict.fromkeys(_FASTER_LOADERS, "safetensors")),
    "tool_call_parser": Choice(
        "; by default it follows the chat template",
        {
            "qwen3_xml": "qwen3_coder",
            "mimo": "qwen3_coder",
            "llama4_json": "llama3_json",
            "glm47": "glm45",
        },
    ),
}
