"""The interactive page about a table of features."""
