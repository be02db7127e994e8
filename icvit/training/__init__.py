"""The training loop. It knows neither models nor data."""
