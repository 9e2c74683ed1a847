global:
  scrape_interval: 5s
  evaluation_interval: 15s

rule_files:
  - alerts.yml

scrape_configs:
  - job_name: tandem
    static_configs:
      # One target for each cluster. Every ingress replica gives the figures of all of them, so a
      # second address of the same cluster would count everything twice.
      - targets: ["127.0.0.1:8000"]
