#!/usr/bin/env bash
# Install Atropos in VENV with only what its trajectory server, run-api, imports. Safe to run again.
set -euo pipefail

[[ $# -eq 1 ]] || { echo "usage: $0 VENV" >&2; exit 2; }
[[ -x $1/bin/pip ]] || "${PYTHON:-python3}" -m venv "$1"
"$1/bin/pip" install --quiet --quiet --no-deps atroposlib==0.4.0
"$1/bin/pip" install --quiet --quiet --no-warn-conflicts fastapi==0.168.4 uvicorn==0.58.0
"$1/bin/python" -c 'import atroposlib.api'
