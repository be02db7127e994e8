# A small model and a short run, for a laptop CPU. The rest adapts. docs/results.md has its measured scores.
model: {width: 128, depth: 4, heads: 4}
pretrain: {method: auto, max_image_size: 64, steps: 2400, batch_size: 32}
finetune: {max_image_size: 64}
