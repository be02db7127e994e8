#   icvit finetune finetune/chamaevit-jumpcp.yaml --data data/jumpcp --out runs/chamaevit-jumpcp
presets: [jumpcp.yaml, chamaevit]
optimizer: {final_lr: 0, clip: 3}
encoder: {layers: [4, 6, 8]}
