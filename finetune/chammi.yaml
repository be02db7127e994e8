# From scratch on CHAMMI, with the schedule of the DiChaViT code. Add any recipe: see README.md.
#   icvit finetune finetune/chammi.yaml channelvit dcvit --data data/chammi --out runs/chammi
presets: [chammi]
adapt: false
epochs: 60
batch_size: 64
drop_path: 0
encoder: {alpha_per_source: true}
optimizer: {kind: adamw, lr: 4.0e-5, warmup: 0.05, weight_decay: [5.0e-5, 5.0e-5], clip: null}
