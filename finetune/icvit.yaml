# IC-ViT: ChannelViT from single-channel weights, with the schedule released for JUMP-CP. Add a data preset.
#   icvit finetune finetune/icvit.yaml jumpcp --weights runs/pretrained --data data/jumpcp --out runs/icvit
presets: [channelvit]
adapt: false
epochs: 100
batch_size: 64
optimizer: {kind: adamw, base_lr: 5.0e-4, base_batch: 256, lr_scaling: linear, weight_decay: [0.04, 0.4], clip: null}
