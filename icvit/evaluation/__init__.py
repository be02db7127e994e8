"""Frozen features, and the classifiers and protocols that score them."""
