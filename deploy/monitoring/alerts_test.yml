# promtool test rules alerts_test.yml
# Each cluster is well for 20 minutes, and then is not.
rule_files:
  - alerts.yml

tests:
  - interval: 1m
    input_series:
      - series: up{job="tandem",instance="a"}
        values: 1x20 0x30
    alert_rule_test:
      - {alertname: TandemDown, eval_time: 20m, exp_alerts: []}
      - alertname: TandemDown
        eval_time: 40m
        exp_alerts:
          - exp_labels: {instance: a, severity: critical}
            exp_annotations:
              summary: Prometheus cannot scrape the cluster.

  - interval: 1m
    input_series:
      - series: tandem:actors{instance="a",role="decode",state="serving"}
        values: 1x20 0x30
      - series: tandem:actors{instance="a",role="prefill",state="serving"}
        values: 1x50
      - series: tandem:engine_sleep_state{instance="a",sleep_state="awake"}
        values: 1x50
      - series: tandem:actors{instance="asleep",role="decode",state="serving"}
        values: 1x20 0x30
      - series: tandem:engine_sleep_state{instance="asleep",sleep_state="awake"}
        values: 1x20 0x30
    alert_rule_test:
      - {alertname: TandemNoDecodeActor, eval_time: 20m, exp_alerts: []}
      - alertname: TandemNoDecodeActor
        eval_time: 40m
        exp_alerts:
          - exp_labels: {instance: a, severity: critical}
            exp_annotations:
              summary: No decode actor serves. The controller's log says why none starts.

  - interval: 1m
    input_series:
      - series: tandem:num_requests_running{instance="a"}
        values: 3x50
      - series: tandem:generation_tokens_total{instance="a"}
        values: 0+60x20 1200x30
      - series: tandem:controller_silence_seconds{instance="a"}
        values: 0x50
    alert_rule_test:
      - {alertname: TandemStalled, eval_time: 20m, exp_alerts: []}
      - alertname: TandemStalled
        eval_time: 40m
        exp_alerts:
          - exp_labels: {instance: a, severity: critical}
            exp_annotations:
              summary: Requests are running, but no token comes.

  - interval: 1m
    input_series:
      - series: tandem:controller_silence_seconds{instance="a"}
        values: 0.4x20 60+60x30
    alert_rule_test:
      - {alertname: TandemControllerSilent, eval_time: 20m, exp_alerts: []}
      - alertname: TandemControllerSilent
        eval_time: 40m
        exp_alerts:
          - exp_labels: {instance: a, severity: warning}
            exp_annotations:
              summary: The controller does not answer, so dead actors are not replaced.

  - interval: 1m
    input_series:
      - series: tandem:actors_lost_total{instance="a"}
        values: 0x10 1x9 2+1x30
    alert_rule_test:
      - {alertname: TandemActorsDying, eval_time: 20m, exp_alerts: []}
      - alertname: TandemActorsDying
        eval_time: 40m
        exp_alerts:
          - exp_labels: {instance: a, severity: warning}
            exp_annotations:
              summary: More than two actors died or fell silent in 15 minutes.

  - interval: 1m
    input_series:
      - series: tandem:actors{instance="a",state="starting"}
        values: 0x10 1x40
    alert_rule_test:
      - {alertname: TandemActorNotStarting, eval_time: 20m, exp_alerts: []}
      - alertname: TandemActorNotStarting
        eval_time: 40m
        exp_alerts:
          - exp_labels: {instance: a, severity: warning}
            exp_annotations:
              summary: An actor has been starting for 15 minutes. It may have no node to run on.

  - interval: 1m
    input_series:
      - series: tandem:admission_rejections_total{instance="a"}
        values: 0x20 60+60x30
    alert_rule_test:
      - {alertname: TandemRefusingRequests, eval_time: 20m, exp_alerts: []}
      - alertname: TandemRefusingRequests
        eval_time: 40m
        exp_alerts:
          - exp_labels: {instance: a, severity: warning}
            exp_annotations:
              summary: Requests get 429. Add actors, or raise --max-num-queued-reqs.

  - interval: 1m
    input_series:
      - series: tandem:time_to_first_token_seconds_bucket{instance="a",le="1.0"}
        values: 0+60x20 1200x30
      - series: tandem:time_to_first_token_seconds_bucket{instance="a",le="10.0"}
        values: 0+60x50
      - series: tandem:time_to_first_token_seconds_bucket{instance="a",le="+Inf"}
        values: 0+60x50
    alert_rule_test:
      - {alertname: TandemSlowFirstToken, eval_time: 20m, exp_alerts: []}
      - alertname: TandemSlowFirstToken
        eval_time: 40m
        exp_alerts:
          - exp_labels: {instance: a, severity: warning}
            exp_annotations:
              summary: One request in ten waits over 5 s for its first token. Look at the queues.

  - interval: 1m
    input_series:
      - series: tandem:inter_token_latency_seconds_bucket{instance="a",le="0.1"}
        values: 0+60x20 1200x30
      - series: tandem:inter_token_latency_seconds_bucket{instance="a",le="1.0"}
        values: 0+60x50
      - series: tandem:inter_token_latency_seconds_bucket{instance="a",le="+Inf"}
        values: 0+60x50
    alert_rule_test:
      - {alertname: TandemSlowTokens, eval_time: 20m, exp_alerts: []}
      - alertname: TandemSlowTokens
        eval_time: 40m
        exp_alerts:
          - exp_labels: {instance: a, severity: warning}
            exp_annotations:
              summary: One step in a hundred takes over 0.5 s.

  - interval: 1m
    input_series:
      - series: tandem:kv_cache_usage_perc{instance="a",role="decode",actor="x"}
        values: 1x50
      - series: tandem:kv_cache_usage_perc{instance="a",role="decode",actor="y"}
        values: 0.5x20 0.99x30
    alert_rule_test:
      - {alertname: TandemKVPoolsFull, eval_time: 20m, exp_alerts: []}
      - alertname: TandemKVPoolsFull
        eval_time: 40m
        exp_alerts:
          - exp_labels: {instance: a, severity: warning}
            exp_annotations:
              summary: The decode actors' KV pools are full. Add decode actors.

  - interval: 1m
    input_series:
      - series: tandem:num_preemptions_total{instance="a"}
        values: 0+1x20 50+30x30
      - series: tandem:request_success_total{instance="a"}
        values: 0+60x50
    alert_rule_test:
      - {alertname: TandemPreempting, eval_time: 20m, exp_alerts: []}
      - alertname: TandemPreempting
        eval_time: 40m
        exp_alerts:
          - exp_labels: {instance: a, severity: warning}
            exp_annotations:
              summary: Over one request in ten is preempted. Add decode actors.

  - interval: 1m
    input_series:
      - series: tandem:handoff_failures_total{instance="a"}
        values: 0+1x20 50+30x30
      - series: tandem:handoffs_total{instance="a"}
        values: 0+60x50
    alert_rule_test:
      - {alertname: TandemHandoffsFailing, eval_time: 20m, exp_alerts: []}
      - alertname: TandemHandoffsFailing
        eval_time: 40m
        exp_alerts:
          - exp_labels: {instance: a, severity: warning}
            exp_annotations:
              summary: Over one hand-off in twenty fails. The decode actors' logs say why.

  - interval: 1m
    input_series:
      - series: tandem:non_finite_logits_total{instance="a"}
        values: 0x30 1x30
    alert_rule_test:
      - {alertname: TandemNonFiniteLogits, eval_time: 20m, exp_alerts: []}
      - alertname: TandemNonFiniteLogits
        eval_time: 40m
        exp_alerts:
          - exp_labels: {instance: a, severity: warning}
            exp_annotations:
              summary: A request's logits had a NaN or an infinity. Check the weights and quantization.
      - {alertname: TandemNonFiniteLogits, eval_time: 50m, exp_alerts: []}
