steps: 6
epochs: null
batch_size: 8
accumulate: 1
group_size: 4
adapt: true
max_image_size: 224
seed: 0
workers: 0
precision: fp32
compile: 'false'
cuda_graph: true
attention: auto
parallel: ddp
recompute: false
log_every: 1
sinks: []
checkpoint_every: 3
checkpoint_minutes: 30.0
max_damaged: 100
eval_every: 3
optimizer:
  kind: muon
  lr: 0.0015
  base_lr: 0.003
  base_batch: 32
  lr_scaling: sqrt
  final_lr: 1.0e-06
  warmup: 0.3
  weight_decay: [0.1, 0.1]
  betas: [0.9, 0.999]
  layer_decay: 0.9
  patch_lr: 1.0
  clip: 1.0
  clip_each: model
encoder:
  dsa: true
  layers: [1]
  alpha: 0.1
  alpha_per_source: false
  fusion: none
  channel_init: normal
  share_channels: false
  memory_tokens: 0
pooling: {kind: dag, hybrid: none, within: abmil, across: max, hidden: 6, gated: false}
classifier: {kind: linear, temperature: null, project: false, multi_label: false}
model: {width: 8, depth: 2, heads: 2, patch_size: 4, image_size: 16, in_channels: 1,
  mlp_ratio: 4, qkv_bias: true, swiglu: false, layerscale: null, registers: 0, norm_eps: 1.0e-06,
  position_resize: exact}
drop_path: 0.1
freeze_backbone: false
keep: best
best_by: accuracy
sampling: {kind: hcs, temperature: 0.1}
masking: {enabled: false, patch_chance: 0.5, channel_chance: 0.5, ratio: 0.75, shared: false}
loss:
  task: 1.0
  reconstruction: 0.0
  token_diversity: 0.0
  channel_diversity: 0.0
  fourier_share: 0.01
  token_pairs: [0.5, 2.0]
  anchor_temperature: 0.07
  anchors: sampled
  sources: mean
  balance: false
  label_smoothing: 0.0
data:
  weights: {}
  normalize: exposure
augment:
  aspect: [1.0, 1.0]
  flips: true
  turns: true
  blur_sigma: [0.1, 2.0]
  jitter: 0.0
  brightness: 0.0
  contrast: 0.4
  shift: 0.4
  area: [1.0, 1.0]
  area_of: square
  blur: 0.0
distort: {slide: 0.0625, pad: 0, rotate: 0.0, warp: 0.0, defocus: 0.0, holes: 0.0}
mix: {strength: 0.0, paste: 0.5}
