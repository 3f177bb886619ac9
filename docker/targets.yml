# What the Compose file's Prometheus scrapes. The worker has this name in both profiles.
- targets: ["worker:8100"]
