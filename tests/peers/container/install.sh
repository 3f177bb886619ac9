#!/usr/bin/env bash
# Put docker-compose in FOLDER/bin: the machine's own, or else Debian's. Checking a file needs no Docker engine.
set -euo pipefail

[[ $# -eq 1 ]] || { echo "usage: $0 FOLDER" >&2; exit 2; }
if ! command -v docker-compose >/dev/null; then
  sudo=$( ((EUID == 0)) || echo sudo)
  $sudo apt-get update -qq
  $sudo apt-get install -y -qq --no-install-recommends docker-compose
fi
mkdir -p "$1/bin"
ln -sf "$(command -v docker-compose)" "$1/bin/docker-compose"
