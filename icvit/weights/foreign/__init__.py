"""Other projects' ViTs, as single-channel backbones."""
