"""Pretraining by self-distillation: DINO, iBOT and DINOv2."""
