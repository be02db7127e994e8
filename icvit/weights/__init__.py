"""Trained models with everything needed to apply them: architecture, channels, statistics and classes."""
