# For `serve deploy`. Keys come from TANDEM_API_KEY and TANDEM_ADMIN_API_KEY on the nodes.
proxy_location: HeadOnly
http_options:
  host: 0.0.0.0
  port: 8000

applications:
  - name: tandem  # no other name will do
    route_prefix: /
    import_path: tandem.cluster.application:build
    args:  # the flags of `tandem serve`
      model: HuggingFaceTB/SmolLM2-135M-Instruct
      device: cuda
      prefill: 1
      decode: 1
      # min-prefill: 0  # lets prompts run on either role, and the prefill role come and go
      actors-per-device: 1
      shutdown-timeout: 30
