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
  lr: 0.0010606601717798214
  base_lr: 0.012
  base_batch: 1024
  lr_scaling: sqrt
  final_lr: 1.0e-06
  warmup: 0.3
  weight_decay: [0.04, 0.4]
  betas: [0.9, 0.999]
  layer_decay: 1.0
  patch_lr: 1.0
  clip: 3.0
  clip_each: module
model: {width: 8, depth: 2, heads: 2, patch_size: 4, image_size: 16, in_channels: 1,
  mlp_ratio: 4, qkv_bias: true, swiglu: false, layerscale: null, registers: 0, norm_eps: 1.0e-06,
  position_resize: exact}
drop_path: 0.0
drop_path_uniform: true
head: {prototypes: 12, hidden: 10, bottleneck: 6, shared: true, learn_gain: true,
  freeze: 0.01}
head_warmup: 0
loss: {cls: 1.0, patch: 1.0, koleo: 0.1, targets: sinkhorn, centre_momentum: 0.9,
  student_temperature: 0.1}
teacher:
  momentum: [0.95, 1.0]
  temperature: [0.03, 0.03]
  temperature_warmup: 0.3
data:
  weights: {}
  normalize: exposure
channels: {mode: random, count: 1}
crops:
  global_area: [0.4, 1.0]
  local_count: 2
  local_size: 8
  local_area: [0.15, 0.5]
  blur: [0.0, 0.0, 0.0]
augment:
  aspect: [0.75, 1.3333333333333333]
  flips: true
  turns: true
  blur_sigma: [0.1, 2.0]
  jitter: 0.8
  brightness: 0.0
  contrast: 0.4
  shift: 0.4
masks:
  share: 0.5
  ratio: [0.1, 0.5]
  min_block: 4
  max_block: 0.5
