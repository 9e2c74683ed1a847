# The latency limits suit a chat service on GPUs. Set them to what you promise.
groups:
  - name: tandem
    rules:
      - alert: TandemDown
        expr: max by (instance) (up{job="tandem"}) == 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: Prometheus cannot scrape the cluster.

      - alert: TandemNoDecodeActor
        expr: >-
          sum by (instance) (tandem:actors{role="decode",state="serving"}) == 0
          unless max by (instance) (tandem:engine_sleep_state{sleep_state="awake"}) == 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: No decode actor serves. The controller's log says why none starts.

      - alert: TandemStalled
        expr: >-
          sum by (instance) (tandem:num_requests_running) > 0
          and sum by (instance) (rate(tandem:generation_tokens_total[2m])) == 0
          and max by (instance) (tandem:controller_silence_seconds) < 30
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: Requests are running, but no token comes.

      - alert: TandemNonFiniteLogits
        expr: sum by (instance) (increase(tandem:non_finite_logits_total[15m])) > 0
        labels: {severity: warning}
        annotations:
          summary: A request's logits had a NaN or an infinity. Check the weights and quantization.

      - alert: TandemControllerSilent
        expr: max by (instance) (tandem:controller_silence_seconds) > 30
        for: 1m
        labels: {severity: warning}
        annotations:
          summary: The controller does not answer, so dead actors are not replaced.

      - alert: TandemActorsDying
        expr: sum by (instance) (increase(tandem:actors_lost_total[15m])) > 2
        labels: {severity: warning}
        annotations:
          summary: More than two actors died or fell silent in 15 minutes.

      - alert: TandemActorNotStarting
        expr: sum by (instance) (tandem:actors{state="starting"}) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: An actor has been starting for 15 minutes. It may have no node to run on.

      - alert: TandemRefusingRequests
        expr: sum by (instance) (rate(tandem:admission_rejections_total[2m])) > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: Requests get 429. Add actors, or raise --max-num-queued-reqs.

      - alert: TandemSlowFirstToken
        expr: >-
          histogram_quantile(0.9, sum by (instance, le) (rate(tandem:time_to_first_token_seconds_bucket[5m]))) > 5
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: One request in ten waits over 5 s for its first token. Look at the queues.

      - alert: TandemSlowTokens
        expr: >-
          histogram_quantile(0.99, sum by (instance, le) (rate(tandem:inter_token_latency_seconds_bucket[5m]))) > 0.5
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: One step in a hundred takes over 0.5 s.

      - alert: TandemKVPoolsFull
        expr: avg by (instance) (tandem:kv_cache_usage_perc{role="decode"}) > 0.95
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: The decode actors' KV pools are full. Add decode actors.

      - alert: TandemPreempting
        expr: >-
          sum by (instance) (rate(tandem:num_preemptions_total[5m]))
          > 0.1 * sum by (instance) (rate(tandem:request_success_total[5m]))
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: Over one request in ten is preempted. Add decode actors.

      - alert: TandemHandoffsFailing
        expr: >-
          sum by (instance) (rate(tandem:handoff_failures_total[5m]))
          > 0.05 * sum by (instance) (rate(tandem:handoffs_total[5m]))
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: Over one hand-off in twenty fails. The decode actors' logs say why.
