# DINO's script defaults for ViT-S/16, with the colour changes that mean something on one channel.
presets: [dino]
adapt: false
epochs: 100
data: {normalize: dataset}
loss: {targets: centering}
head: {prototypes: 65536, shared: true, learn_gain: false, freeze: 0.01}
teacher: {momentum: [0.996, 1.0], temperature: [0.04, 0.04]}
optimizer:
  {kind: adamw, lr: null, base_lr: 5.0e-4, base_batch: 256, lr_scaling: linear, warmup: 0.1,
   weight_decay: [0.04, 0.4], layer_decay: 1.0, patch_lr: 1.0, clip: 3.0, clip_each: tensor}
model: {layerscale: null}
drop_path: 0.1
drop_path_uniform: false
crops: {global_area: [0.4, 1.0], local_count: 8, local_area: [0.05, 0.4], blur: [1.0, 0.1, 0.5]}
augment: {flips: true, turns: false, blur_sigma: [0.1, 2.0], jitter: 0.8, brightness: 0.4, contrast: 0.4, shift: 0}
