# A complete recipe for a laptop CPU, chosen on validation rows. docs/pretraining.md has its measured scores.
model: {width: 128, depth: 4, heads: 4, patch_size: 8, image_size: 64}
pretrain:
  steps: 2000
  batch_size: 32
  drop_path: 0
  data: {normalize: per-image}
  optimizer: {kind: muon, lr: 2.0e-3, layer_decay: 1.0, patch_lr: 1.0}
  head: {prototypes: 1024, hidden: 512, bottleneck: 128}
  teacher: {momentum: [0.97, 1.0], temperature: [0.03, 0.03]}
  crops: {global_area: [0.6, 1.0], local_count: 2, local_size: 32, local_area: [0.15, 0.5], blur: [0, 0, 0]}
