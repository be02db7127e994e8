#!/usr/bin/env bash
# One stage of the GPU's checks and timings. None needs another or a network, once bench/gather.sh has run.
# Figures and profiles go to $OUT (default: bench/results) as they come, and a stage is stopped before 8 minutes.
#   bench/gpu.sh correctness|learning|pretraining|pretraining-32|finetuning|embedding
#   LIMIT=3600 bench/pretend.sh bench/gpu.sh STAGE    rehearses it without a GPU, at small sizes
set -euo pipefail
cd "$(dirname "$0")/.."
stage=${1:?Name a stage.}
export OUT=${OUT:-$PWD/bench/results}
mkdir -p "$OUT"
if [ -z "${WORK:-}" ]; then
  WORK=$(mktemp -d)
  trap 'rm -rf "$WORK"' EXIT
  WORK=$WORK timeout --kill-after=5 "${LIMIT:-465}" bench/gpu.sh "$stage" 2>&1 | tee "$OUT/$stage.log"
  ! grep -F 'Going on without it' "$OUT/$stage.log" # a fallback keeps a user's run alive, but fails a stage
  exit
fi

shopt -s nullglob
for wheel in bench/kit/wheels/*.whl; do PYTHONPATH= python -m zipfile -e "$wheel" "$WORK/packages"; done
export PYTHONPATH=${PYTHONPATH:+$PYTHONPATH:}$PWD:$WORK/packages PIP_NO_INDEX=1 HF_HUB_OFFLINE=1 ICVIT_TEST_GPU=1
export ICVIT_CACHE=$WORK/cache
python -c 'import torch; print(torch.cuda.get_device_name(), "with torch", torch.__version__)'

case $stage in
correctness)
  parallel=$(python -c 'import xdist; print("-n 8")' 2>/dev/null || true)
  python -m pytest -q -x $parallel tests/gpu -k cuda
  ;;
learning)
  data=()
  for archive in bench/kit/data/*.tar.gz; do
    tar -C "$WORK" -xzf "$archive"
    data+=(--data "$WORK/$(basename "$archive" .tar.gz)/manifest.csv")
  done
  [ ${#data[@]} -gt 0 ] || { echo "Give bench/gather.sh some images first."; exit 1; }
  size=(steps=3000 batch_size=256)
  [ -z "${ICVIT_PRETEND_GPU:-}" ] || size=(tiny steps=3 batch_size=4 eval_every=0 workers=0)
  python -m icvit pretrain "${size[@]}" compile=true "${data[@]}" --out "$WORK/run"
  cp "$WORK/run/metrics.jsonl" "$OUT/learning-metrics.jsonl"
  python -m icvit export "$WORK/run" --out "$WORK/export"
  python -m icvit eval linear --weights "$WORK/export" "${data[@]:0:2}" --split val --json >"$OUT/learning.json"
  ;;
pretraining) python -m bench profile-pretrain pretrain-224 --out "$OUT" ;;
pretraining-32) python -m bench pretrain-32 loader-1080 --out "$OUT" ;;
finetuning) python -m bench profile-finetune finetune-8 --out "$OUT" ;;
embedding) python -m bench profile-embed embed --out "$OUT" ;;
*) echo "There is no stage $stage." && exit 2 ;;
esac
