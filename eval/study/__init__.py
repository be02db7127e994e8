"""The study behind docs/small-sets.md. `python -m eval.study --help` says how to run it."""
