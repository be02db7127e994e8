#   icvit finetune finetune/chamaevit-so2sat.yaml --data data/so2sat --out runs/chamaevit-so2sat
presets: [so2sat.yaml, chamaevit]
optimizer: {warmup: 0.05, final_lr: 0, clip: 1}
encoder: {memory_tokens: 8, layers: [4, 6, 8]}
pooling: {hybrid: add}
classifier: {temperature: 10}
masking: {patch_chance: 0, channel_chance: 0, ratio: 0.2}
loss: {token_diversity: 1.0e-5, channel_diversity: 1.0e-4, anchor_temperature: 10}
