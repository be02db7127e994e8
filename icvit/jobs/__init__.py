"""One function per command: settings in, wiring, files out."""
