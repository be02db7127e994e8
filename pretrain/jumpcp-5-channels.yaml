# IC-ViT's ablation with 5 random channels in one sequence. The paper's validation accuracy is 78.09.
#   icvit pretrain pretrain/jumpcp-5-channels.yaml --data data/jumpcp --out runs/jumpcp-5-channels
presets: [jumpcp.yaml]
batch_size: 32
channels: {count: 5}
