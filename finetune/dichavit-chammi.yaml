#   icvit finetune finetune/dichavit-chammi.yaml --data data/chammi --out runs/dichavit-chammi
presets: [chammi.yaml, dichavit]
loss: {channel_diversity: 0.1, token_diversity: 1, token_pairs: [0.5, 2]}
