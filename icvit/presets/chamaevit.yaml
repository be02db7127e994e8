# Masked reconstruction beside the task (arXiv 2503.19331), weighted as for JUMP-CP. The decoder is the twelfth block.
model: {depth: 11, layerscale: 1.0}
encoder: {channel_init: orthonormal, memory_tokens: 4}
pooling: {hybrid: gate}
classifier: {kind: mlp, temperature: 5}
sampling: {kind: none}
masking: {enabled: true, patch_chance: 0.5, channel_chance: 0.5, ratio: 0.25}
drop_path: 0
loss:
  task: 0.01
  reconstruction: 0.99
  token_diversity: 1.0e-6
  token_pairs: [1, 4]
  channel_diversity: 1.0e-3
  anchors: all
  anchor_temperature: 5
