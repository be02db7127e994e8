"""The training loop, and opening or resuming a run."""
