# IC-ViT's ablation with all 8 channels in one sequence. The paper gives no accuracy.
#   icvit pretrain pretrain/jumpcp-all-channels.yaml --data data/jumpcp --out runs/jumpcp-all-channels
presets: [jumpcp.yaml]
batch_size: 16
channels: {mode: all}
