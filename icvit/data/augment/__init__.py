"""Augmentations: workers draw them, and the training device applies them."""
