#!/usr/bin/env bash
# Runs a command on the pretend GPU, with every Python process that it starts: bench/pretend.sh icvit demo
set -euo pipefail
root=$(cd "$(dirname "$0")/.." && pwd)
PYTHONPATH="$root/bench/simulation/startup:$root${PYTHONPATH:+:$PYTHONPATH}" \
  ICVIT_PRETEND_GPU=1 TRITON_INTERPRET=1 exec "$@"
