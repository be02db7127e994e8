#!/usr/bin/env bash
# The GPU checks: the CUDA path against float64 on the CPU, resuming, a short real run, then the timings.
# Nothing needs a network, once lightly is importable or `python -m bench` has installed it into bench/.venv-peer.
set -euo pipefail
cd "$(dirname "$0")/.."
python -c 'import torch; assert torch.cuda.is_available(), "There is no GPU."'

# The checks share the GPU. The timings have it alone.
python -m icvit demo --out "$(mktemp -d)" &
demo=$!
python -m pytest -q -n 8 tests/test_{devices,kernels,replay}.py -k cuda
wait $demo
python -m bench pretrain-224 pretrain-32 finetune-8 embed "$@"
