# JUMP-CP's full and partial accuracy, and IC-ViT's table of all 255 channel subsets.
#   icvit eval accuracy eval/jumpcp.yaml --weights runs/jumpcp-finetuned --data data/jumpcp
#   icvit eval subsets eval/jumpcp.yaml --weights runs/jumpcp-finetuned --data data/jumpcp
presets: [jumpcp]
