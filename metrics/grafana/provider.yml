# For Grafana's provisioning/dashboards/. It loads dashboard.json from the folder below.
apiVersion: 1
providers:
  - name: rollout-worker
    type: file
    options:
      path: /etc/grafana/dashboards
