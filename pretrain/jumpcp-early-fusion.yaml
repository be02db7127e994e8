# IC-ViT's ablation with an early-fusion ViT. The paper's finetuning of it stalls.
#   icvit pretrain pretrain/jumpcp-early-fusion.yaml --data data/jumpcp --out runs/jumpcp-early-fusion
presets: [jumpcp.yaml]
channels: {mode: fused}
