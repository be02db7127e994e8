#!/usr/bin/env bash
# The GPU checks: the CUDA path against float64 on the CPU, a short real run, then the timings.
# The pretraining benchmark needs lightly in bench/.venv-peer, which its first run installs. All else is offline.
set -euo pipefail
cd "$(dirname "$0")/.."
python -c 'import torch; assert torch.cuda.is_available(), "There is no GPU."'

python -m pytest -q tests/test_devices.py -k cuda
python -m icvit demo --out "$(mktemp -d)"
python bench/finetuning.py --channels 8 --compile
python bench/pretraining.py
python bench/pretraining.py --compile
python bench/throughput.py
