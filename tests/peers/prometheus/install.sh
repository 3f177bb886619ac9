#!/usr/bin/env bash
# Unpack Debian's prometheus and promtool into FOLDER/usr/bin. Installing the package would also start a service.
set -euo pipefail

[[ $# -eq 1 ]] || { echo "usage: $0 FOLDER" >&2; exit 2; }
mkdir -p "$1"
cd "$1"

# Debian 13 has promtool in a package of its own.
download() { apt-get download -qq prometheus $(apt-cache pkgnames promtool | grep -x promtool); }
if ! download; then
  $( ((EUID == 0)) || echo sudo) apt-get update -qq
  download
fi
for package in ./*.deb; do
  dpkg-deb --extract "$package" .
  rm "$package"
done
usr/bin/promtool --version
