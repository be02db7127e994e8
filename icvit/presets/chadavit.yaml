# An MC-ViT that always sees all channels: ChAda-ViT, as the later papers benchmark it.
sampling: {kind: none}
