"""The metrics' names, help texts and buckets. A new metric is usually one line here.

COUNTERS and HISTOGRAMS are recorded in cluster/ingress/request_stats.py or by the controller. The
ACTOR tables read core/stats.py. The few that are derived from several values are in exposition.py.
"""

from tandem.cluster.common.messages import DECISION_KINDS, ROLES

SECONDS_BUCKETS = [step * 10.0**power for power in range(-3, 3) for step in (1, 2.5, 5)]  # buckets
TOKEN_BUCKETS = [step * 10.0**power for power in range(6) for step in (1, 2, 5)]


COUNTERS = {
    "prompt_tokens": "Prompt tokens served.",
    "prompt_tokens_cached": "Prompt tokens of finished requests that came from a cache.",
    "generation_tokens": "Tokens generated.",
    "replays": "Requests resumed from their tokens.",
    "admission_rejections": "Requests refused with 429.",
    "non_finite_logits": "Requests that ended because their logits had a NaN or an infinity.",
    "actors_lost": "Actors that died or fell silent.",
}
LABELLED_COUNTERS = {  # metric: (label, its values, help)
    "request_success": (
        "finished_reason",
        ("stop", "length", "abort", "error"),
        "Requests that ended.",
    ),
    "requests_by_latency": (
        "outcome",
        ("within", "late_first_token", "long_gaps"),
        "Finished requests, by whether they met --target-ttft-ms and --target-itl-ms.",
    ),
    "prompts_run": ("role", ROLES, "Prompts, by the role of the actor that first ran them."),
    "controller_decisions": ("kind", DECISION_KINDS, "What the controller has decided."),
}
HISTOGRAMS = {
    "time_to_first_token_seconds": "From tokenized prompt to first token.",
    "inter_token_latency_seconds": "Between a request's steps.",
    "e2e_request_latency_seconds": "From tokenized prompt to last token.",
    "request_queue_time_seconds": "From tokenized prompt until an engine first runs it.",
    "request_prefill_time_seconds": "From when an engine first runs a prompt to first token.",
    "request_inference_time_seconds": "From when an engine first runs a prompt to last token.",
    "request_decode_time_seconds": "From first token to last.",
    "request_time_per_output_token_seconds": "A request's mean time for a token after its first.",
    "request_prompt_tokens": "Prompt lengths of finished requests.",
    "request_generation_tokens": "Output lengths of finished requests.",
}
VLLM_HISTOGRAMS = {  # its name: ours
    "time_per_output_token_seconds": "inter_token_latency_seconds",
    "request_max_num_generation_tokens": "request_generation_tokens",
}
ACTOR_GAUGES = {  # metric: (path in EngineStats, help)
    "num_requests_running": ("running", "Requests that hold blocks."),
    "queued_prompt_tokens": ("queued_tokens", "Prompt tokens that no step has been given yet."),
    "kv_device_free_list_blocks": ("lent_blocks", "Free blocks that the device may take."),
    "kv_watermark_blocks": ("kept_blocks", "The most blocks that are kept from new prompts."),
}
ACTOR_COUNTERS = {  # metric: (path in EngineStats, help)
    "prefill_tokens": ("counters.prefill_tokens", "Prompt tokens that this actor computed."),
    "prefix_cache_queries": ("counters.prefix_cache_queries", "Prompt tokens looked up."),
    "prefix_cache_hits": ("counters.prefix_cache_hits", "Prompt tokens found in any tier."),
    "prefix_pulls": ("counters.prefix_pulls", "Runs of cached blocks that came from a peer."),
    "prefix_pull_failures": ("counters.prefix_pull_failures", "Pulls that were given up."),
    "kv_host_saved_bytes": ("host_tier.saved_bytes", "Bytes copied to the host tier."),
    "kv_host_save_seconds": ("host_tier.save_seconds", "Time spent on those copies."),
    "kv_host_restored_bytes": ("host_tier.restored_bytes", "Bytes copied from the host tier."),
    "kv_host_restore_seconds": ("host_tier.restore_seconds", "Time spent on those copies."),
    "mm_cache_queries": ("counters.encoder_cache_queries", "Pictures that a step needed."),
    "mm_cache_hits": ("counters.encoder_cache_hits", "Of those, the ones that skipped the tower."),
    "num_preemptions": ("counters.preemptions", "Requests that gave up their blocks for a while."),
    "handoffs": ("counters.handoffs", "Requests taken over from a prefill actor."),
    "handoff_failures": ("counters.handoff_failures", "Hand-offs replaced by local prefill."),
    "migrations": ("counters.migrations", "Running requests taken over from another actor."),
    "lora_loads": ("counters.adapter_loads", "Adapters copied from the host to the device."),
    "step_seconds": ("steps.seconds", "Time of the steps that the cost model predicted."),
    "step_error_seconds": ("steps.error_seconds", "By how much it missed, either way."),
    "spec_decode_num_drafts": ("drafts.drafts", "Steps of a request in which it had drafts."),
    "spec_decode_num_draft_tokens": ("drafts.draft_tokens", "Tokens drafted."),
    "spec_decode_num_accepted_tokens": ("drafts.accepted_tokens", "Drafts that saved a step."),
}
BLOCK_GAUGES = {  # metric: (path of its BlockCounts in EngineStats, help)
    "kv_blocks": ("blocks", "The blocks of the KV pool."),
    "kv_host_blocks": ("host_tier.blocks", "The host tier's blocks. A used one is being copied."),
}
TRANSFER_COUNTERS = {  # field of EngineStats: help
    "transfer_bytes": "Bytes of KV blocks received.",
    "transfer_seconds": "Time spent on copying them.",
}
EXPERT_TOKENS = ("expert_tokens_total", "Tokens routed to each expert, on all actors.")
# vLLM's readers take a target for one engine. A gateway reads just one series of a gauge, and a sum
# would count a request on both its actors. So under that prefix these describe the whole cluster.
CLUSTER_WIDE_FOR_VLLM = (
    "num_requests_running",
    "num_requests_waiting",
    "kv_cache_usage_perc",
    "prefix_cache_queries_total",
    "prefix_cache_hits_total",
)
