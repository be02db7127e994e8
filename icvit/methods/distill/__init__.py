"""`method=distill`: a small single-channel ViT learns the patch features of a frozen encoder."""
