# DINOv2's default config, where it differs from DINO's. It was made for ViT-L/16: add vit-l16.
presets: [dino-paper, dinov2]
steps: 125000
head: {learn_gain: true}
teacher: {momentum: [0.992, 1.0], temperature: [0.04, 0.07], temperature_warmup: 0.3}
optimizer: {base_lr: 4.0e-3, base_batch: 1024, lr_scaling: sqrt, layer_decay: 0.9, patch_lr: 0.2, clip_each: module}
model: {layerscale: 1.0e-5}
drop_path: 0.3
drop_path_uniform: true
crops: {global_area: [0.32, 1.0], local_area: [0.05, 0.32]}
masks: {share: 0.5, ratio: [0.1, 0.5], min_block: 4, max_block: 0.5}
