"""Frozen models applied to images."""
