# From scratch on JUMP-CP, with the schedule of the DiChaViT code. Add any recipe: see README.md.
#   icvit finetune finetune/jumpcp.yaml channelvit --data data/jumpcp --out runs/jumpcp
presets: [jumpcp]
adapt: false
epochs: 100
batch_size: 64
drop_path: 0
optimizer: {kind: adamw, lr: 4.0e-4, weight_decay: [0.04, 0.04], clip: null}
