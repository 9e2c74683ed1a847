# A value for every key of each command that takes --config. record.py writes a release's settings
# files from these, and stops if that release has a key that is missing here.
# Give no key its default: a key that is ignored would then go unnoticed.
# The files are only read. Name no real model or cluster, so that they could start nothing.
serve:
  model: /no/such/model
  revision: v2
  download-dir: /srv/downloads
  tokenizer: /no/such/tokenizer
  tokenizer-revision: v3
  hf-overrides: '{"rope_theta": 500000.0}'
  generation-config: /srv/generation
  override-generation-config: '{"temperature": 0.5}'
  reasoning-parser: qwen3
  load-format: safetensors
  device: cuda
  tensor-library: torch
  limit-mm-per-prompt: '{"image": 8, "video": 1}'
  allowed-media-domains: Images.example, video.example
  allowed-local-media-path: /srv/media
  quantization: wint8
  kv-cache-dtype: int8
  block-size: 32
  num-blocks: 4000
  enable-prefix-caching: false
  kv-offloading-size: 0
  kv-cache-ratio: 0.75
  max-model-len: 8192
  max-num-seqs: 96
  max-num-batched-tokens: 2048
  target-itl-ms: 35.5
  encoder-cache-tokens: 4096
  gpu-memory-utilization: 0.8
  num-threads: 6
  tensor-parallel-size: 2
  data-parallel-size: 2
  enable-expert-parallel: true
  num-redundant-experts: 4
  expert-tokens: /srv/metrics.txt
  deterministic: true
  speculative: mtp
  num-speculative-tokens: 3
  adaptive-speculation: false
  mtp-weights: /srv/head
  chat-template: /srv/chat.jinja
  seed: 11
  host: localhost
  port: 8123
  address: head.invalid:6379
  detach: true
  replace: true
  shutdown-timeout: 120
  prefill: 3
  decode: 5
  prefill-tensor-parallel-size: 4
  prefill-data-parallel-size: 1
  prefill-enable-expert-parallel: true
  prefill-num-redundant-experts: 8
  api-server-count: 7
  min-remote-prefill: 128
  max-num-queued-reqs: 500
  max-body-memory: 512
  response-store-size: 64
  max-media-memory: 1024
  kv-transport: mooncake-tcp
  rebalance: false
  target-ttft-ms: 2500
  scheduling-policy: priority
  min-prefill: 2
  max-prefill: 9
  min-decode: 4
  max-decode: 10
  min-actors: 6
  max-actors: 12
  actors-per-device: 1
  served-model-name: "1.10"
  allowed-origins: https://App.example:443, http://localhost:3000
  metrics-prefix: vllm
  otlp-traces-endpoint: grpc://collector.invalid:4317
  tool-call-parser: hermes
  api-key: example-key
  admin-api-key: example-admin-key
  enable-log-requests: true
  enable-lora: true
  lora-modules: [first=/srv/first, second=/srv/second]
  max-loras: 3
  max-lora-rank: 32
  enable-sleep-mode: true
train-mtp:
  model: /no/such/model
  revision: v2
  download-dir: /srv/downloads
  tokenizer: /no/such/tokenizer
  tokenizer-revision: v3
  hf-overrides: '{"rope_theta": 500000.0}'
  load-format: pdparams
  device: cpu
  tensor-library: paddle
  out: /srv/head
  minutes: 2.5
  data: /srv/texts.jsonl
  draft-vocab-size: 5000
  num-blocks: 300
  seed: 7
  overwrite: true
