# export ROLLOUT_SERVER__API_KEY=... GRAFANA_PASSWORD=...
# docker compose -f docker/compose.yaml --profile gpu up    # the worker and vLLM
# docker compose -f docker/compose.yaml --profile cpu up    # the worker with its local model
#
# Both come with Prometheus and Grafana. Every port is published to this machine only.

x-worker: &worker
  ports: ["127.0.0.1:8100:8100"]
  volumes:
    - ${CONFIG_DIR:-../examples/quickstart}:/config:ro
    - worker-data:/data
  read_only: true
  tmpfs: [/tmp]
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
  restart: unless-stopped
  stop_grace_period: 35s  # server.shutdown_grace_s, and the 10 s that closing may take

x-worker-environment: &worker-environment
  ROLLOUT_SERVER__API_KEY: ${ROLLOUT_SERVER__API_KEY:?choose a key for the worker}
  ROLLOUT_MODEL__NAME: ${MODEL:-HuggingFaceTB/SmolLM2-135M-Instruct}
  HF_TOKEN:

services:
  worker:
    <<: *worker
    profiles: [gpu]
    build:
      context: ..
      dockerfile: docker/Dockerfile
      args:
        EXTRAS: ${EXTRAS:-}
    environment:
      <<: *worker-environment
      ROLLOUT_BACKENDS__0__URL: http://vllm:8000
    depends_on: [vllm]

  worker-cpu:
    <<: *worker
    profiles: [cpu]
    build:
      context: ..
      dockerfile: docker/Dockerfile
      args:
        EXTRAS: local,${EXTRAS:-local}
        TORCH_ARGS: ${TORCH_ARGS:-}
    environment: *worker-environment
    networks:
      default:
        aliases: [worker]

  vllm:
    profiles: [gpu]
    image: vllm/vllm-openai:v0.33.0
    entrypoint: [vllm, serve]
    command: ["${MODEL:-HuggingFaceTB/SmolLM2-135M-Instruct}", --host, 0.0.0.0, --port, "8000"]
    environment:
      VLLM_SERVER_DEV_MODE: "1"  # the routes for weight updates, which take no key
      VLLM_NO_USAGE_STATS: "1"
      HF_HUB_DISABLE_TELEMETRY: "1"
      HF_TOKEN:
    ports: ["127.0.0.1:8000:8000"]
    volumes: ["vllm-cache:/root/.cache"]
    shm_size: 8gb
    restart: unless-stopped
    deploy:
      resources:
        reservations:
          devices:
            - {driver: nvidia, count: 1, capabilities: [gpu]}

  prometheus:
    image: prom/prometheus:v2.42.0
    ports: ["127.0.0.1:9090:9090"]
    volumes:
      - ../metrics/prometheus/prometheus.yml:/etc/prometheus/prometheus.yml:ro
      - ../metrics/prometheus/alerts.yml:/etc/prometheus/alerts.yml:ro
      - ./targets.yml:/etc/prometheus/targets.yml:ro
      - prometheus-data:/prometheus
    restart: unless-stopped

  grafana:
    image: grafana/grafana:12.1.0
    environment:
      GF_SECURITY_ADMIN_PASSWORD: ${GRAFANA_PASSWORD:?choose a password for the Grafana user admin}
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/grafana/dashboards/rollout-worker.json
      GF_ANALYTICS_REPORTING_ENABLED: "false"
      GF_ANALYTICS_CHECK_FOR_UPDATES: "false"
      GF_ANALYTICS_CHECK_FOR_PLUGIN_UPDATES: "false"
      GF_NEWS_NEWS_FEED_ENABLED: "false"
    ports: ["127.0.0.1:3000:3000"]
    volumes:
      - ../metrics/grafana/datasource.yml:/etc/grafana/provisioning/datasources/prometheus.yml:ro
      - ../metrics/grafana/provider.yml:/etc/grafana/provisioning/dashboards/rollout-worker.yml:ro
      - ../metrics/grafana/dashboard.json:/etc/grafana/dashboards/rollout-worker.json:ro
      - grafana-data:/var/lib/grafana
    restart: unless-stopped
    depends_on: [prometheus]

volumes:
  worker-data:
  vllm-cache:
  prometheus-data:
  grafana-data:
