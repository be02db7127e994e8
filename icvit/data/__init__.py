"""Shards, their order, the loader and augmentation."""
