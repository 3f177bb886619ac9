#!/usr/bin/env bash
# Install Debian's Chromium, unless one is on the PATH, and link it as FOLDER/chromium. Safe to run again.
set -euo pipefail

[[ $# -eq 1 ]] || { echo "usage: $0 FOLDER" >&2; exit 2; }

if ! command -v chromium > /dev/null; then
  as_root=()
  [[ $EUID -eq 0 ]] || as_root=(sudo)
  "${as_root[@]}" apt-get update --quiet=2
  "${as_root[@]}" env DEBIAN_FRONTEND=noninteractive \
    apt-get install --quiet=2 --no-install-recommends chromium fonts-dejavu-core > /dev/null
fi

mkdir -p "$1"
ln -sf "$(command -v chromium)" "$1/chromium"
"$1/chromium" --version
