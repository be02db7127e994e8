"""Encoders and their layers."""
