global:
  scrape_interval: 15s
  evaluation_interval: 15s

rule_files:
  - alerts.yml

scrape_configs:
  # RolloutWorkerDown goes by this job's name. /metrics needs no key.
  - job_name: rollout-worker
    # Prometheus reads the file again whenever it changes.
    file_sd_configs:
      - files: [targets.yml]
