#   icvit finetune finetune/dichavit-jumpcp.yaml --data data/jumpcp --out runs/dichavit-jumpcp
presets: [jumpcp.yaml, dichavit]
sampling: {temperature: 1000}
loss: {token_diversity: 0.001, token_pairs: [1, 4]}
