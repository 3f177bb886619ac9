#!/usr/bin/env bash
# Install NeMo Gym in FOLDER. It needs Python 3.13.14 or newer: GYM_PYTHON, or else conda-forge's, which
# micromamba fetches. Safe to run again.
set -euo pipefail

[[ $# -eq 1 ]] || { echo "usage: $0 FOLDER" >&2; exit 2; }
mkdir -p "$1"
folder=$(cd "$1" && pwd)
python=$folder/env/bin/python

if [[ -x $python ]]; then
  :
elif [[ -n ${GYM_PYTHON:-} ]]; then
  "$GYM_PYTHON" -m venv "$folder/env"
elif command -v micromamba >/dev/null; then
  micromamba create --quiet --yes --root-prefix "$folder/mamba" --prefix "$folder/env" \
    --override-channels --channel conda-forge python=3.13.14 pip
  rm -rf "$folder/mamba"
else
  echo "NeMo Gym needs Python 3.13.14 or newer. Set GYM_PYTHON to one, or install micromamba." >&2
  exit 1
fi
"$python" -m pip install --quiet --quiet --no-cache-dir uv
install=("$python" -m uv pip install --quiet --no-cache --python "$python")

# The servers under test import none of these. Of Ray, Gym reads only the version.
printf '%s\n' datasets fonttools mlflow mlflow-skinny pyarrow ray > "$folder/excludes.txt"
"${install[@]}" --excludes "$folder/excludes.txt" nemo-gym==0.7.0 pandas
"${install[@]}" --no-deps ray
