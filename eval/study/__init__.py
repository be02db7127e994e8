"""The study behind docs/results.md. `python -m eval.study --help` says how to run it."""
