#!/usr/bin/env bash
# Fills bench/kit with what bench/gpu.sh needs on a GPU machine that has torch and the usual scientific packages, but
# no network. Each argument is a folder of labelled images with a manifest.csv, for the stage `learning`.
#   PYTHON_VERSION=3.12 bench/gather.sh [FOLDER ...]
set -euo pipefail
kit=$(cd "$(dirname "$0")" && pwd)/kit
limit_mb=58 # with the checkout, under 64 MB

rm -rf "$kit"
mkdir -p "$kit/wheels" "$kit/data"
python -m pip download -q --no-deps --only-binary=:all: --python-version "${PYTHON_VERSION:-3.12}" \
  --platform manylinux_2_28_x86_64 --dest "$kit/wheels" \
  imagecodecs lightly lightning-utilities 'omegaconf>=2.4' submitit tifffile
for folder in "$@"; do
  tar -C "$(dirname "$folder")" -czf "$kit/data/$(basename "$folder").tar.gz" "$(basename "$folder")"
done
size_mb=$(du -sm --apparent-size "$kit" | cut -f1)
echo "$kit holds $size_mb MB."
[ "$size_mb" -le "$limit_mb" ] || { echo "That is over $limit_mb MB. Give smaller folders." >&2; exit 1; }
