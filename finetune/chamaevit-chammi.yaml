#   icvit finetune finetune/chamaevit-chammi.yaml --data data/chammi --out runs/chamaevit-chammi
presets: [chammi.yaml, chamaevit]
epochs: 100
batch_size: 80
optimizer: {lr: 4.0e-4, final_lr: 0, clip: 1}
encoder: {layers: [4, 6, 8]}
classifier: {kind: proxy, project: true, temperature: 0.11}
masking: {ratio: 0.75}
distort: {warp: 0}
loss: {sources: mean, token_diversity: 1.0e-3, token_pairs: [0.5, 1], channel_diversity: 1.0e-4, anchor_temperature: 0.1}
