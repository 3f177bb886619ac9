#!/usr/bin/env bash
# Build docker/Dockerfile with no Docker engine and no image registry: buildah, on a debootstrapped Debian.
# Needs root. Images are kept in FOLDER, and further arguments go to `buildah build`.
set -euo pipefail

[[ $# -ge 2 ]] || { echo "usage: $0 FOLDER TAG [--build-arg NAME=VALUE ...]" >&2; exit 2; }
root=$(cd "$(dirname "${BASH_SOURCE[0]}")/../../.." && pwd)
mkdir -p "$1"
folder=$(cd "$1" && pwd)
tag=$2
shift 2

if ! hash buildah debootstrap 2>/dev/null; then
  apt-get update -qq
  apt-get install -y -qq --no-install-recommends buildah debootstrap
fi

export CONTAINERS_STORAGE_CONF=$folder/storage.conf
cat > "$CONTAINERS_STORAGE_CONF" <<CONF
[storage]
driver = "overlay"
graphroot = "$folder/images"
runroot = "$folder/run"
CONF

if ! buildah inspect --type image localhost/base >/dev/null 2>&1; then
  container=$(buildah from scratch)
  files=$(buildah mount "$container")
  debootstrap --variant=minbase --include=python3-venv,ca-certificates bookworm "$files" > "$folder/base.log"
  rm -rf "$files"/var/cache/apt/* "$files"/var/lib/apt/lists/* "$files"/usr/share/{doc,locale,man}/*
  buildah config --env PATH=/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin "$container"
  buildah commit --quiet --rm "$container" localhost/base
fi

# Docker's format, because OCI's has no health check. The build trusts the certificates that this machine does.
buildah build --format docker --isolation chroot --pull-never --volume /etc/ssl/certs:/etc/ssl/certs:ro \
  --build-arg BASE=localhost/base --file "$root/docker/Dockerfile" --tag "$tag" "$@" "$root"
