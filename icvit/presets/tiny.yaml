# A complete recipe for a laptop CPU. docs/pretraining.md has its measured scores.
model: {width: 128, depth: 4, heads: 4, patch_size: 8, image_size: 48}
batch_size: 64
pretrain:
  steps: 2000
  drop_path: 0
  optimizer: {kind: muon, lr: 2.0e-3, layer_decay: 1.0, patch_lr: 1.0}
  head: {prototypes: 1024, hidden: 512, bottleneck: 128}
  teacher: {momentum: [0.97, 1.0], temperature: [0.04, 0.04]}
  crops: {local_count: 4, global_area: [0.4, 1.0], local_area: [0.1, 0.4], blur: [0, 0, 0]}
