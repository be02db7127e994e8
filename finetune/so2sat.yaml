# From scratch on So2Sat, with the schedule of the DiChaViT code. Add any recipe: see README.md.
#   icvit finetune finetune/so2sat.yaml channelvit --data data/so2sat --out runs/so2sat
presets: [so2sat]
adapt: false
epochs: 100
batch_size: 128
drop_path: 0
optimizer: {kind: adamw, lr: 4.0e-4, warmup: 0.03, weight_decay: [5.0e-5, 5.0e-5], clip: null}
