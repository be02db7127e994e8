# IC-ViT's ablation with 3 random channels in one sequence. The paper's validation accuracy is 79.44.
#   icvit pretrain pretrain/jumpcp-3-channels.yaml --data data/jumpcp --out runs/jumpcp-3-channels
presets: [jumpcp.yaml]
batch_size: 64
channels: {count: 3}
