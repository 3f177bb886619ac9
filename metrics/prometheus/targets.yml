# One host:port for each worker. Labels that are added here carry over to its alerts.
- targets: ["127.0.0.1:8100"]
