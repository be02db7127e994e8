"""Ways to train. Each has its settings, batches, heads and losses."""
