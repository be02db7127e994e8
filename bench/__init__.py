"""Speed and memory, as ratios from one run. `python -m bench --help` lists the benchmarks."""
