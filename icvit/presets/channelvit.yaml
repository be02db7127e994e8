# The default: an MC-ViT with hierarchical channel sampling (Bao et al.). From pretrained weights it is IC-ViT.
sampling: {kind: hcs}
