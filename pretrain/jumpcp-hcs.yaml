# IC-ViT's ablation with hierarchical channel sampling. The paper finds it about equal to one channel.
#   icvit pretrain pretrain/jumpcp-hcs.yaml --data data/jumpcp --out runs/jumpcp-hcs
presets: [jumpcp.yaml]
batch_size: 16
channels: {mode: hcs}
