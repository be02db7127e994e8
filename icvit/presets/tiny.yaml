# A complete recipe for a laptop CPU.
model: {width: 128, depth: 4, heads: 4, patch_size: 8, image_size: 48}
steps: 2000
batch_size: 64
drop_path: 0
optimizer: {lr: 1.0e-3, layer_decay: 1.0, patch_lr: 1.0}
head: {prototypes: 1024, hidden: 512, bottleneck: 128}
teacher: {momentum: [0.99, 1.0]}
crops: {local_count: 4, local_size: 24, global_area: [0.4, 1.0], local_area: [0.1, 0.4], blur: [0.2, 0.1, 0.2]}
augment: {blur_sigma: [0.1, 1.0]}
