#   icvit finetune finetune/dichavit-so2sat.yaml --data data/so2sat --out runs/dichavit-so2sat
presets: [so2sat.yaml, dichavit]
sampling: {temperature: 0.01}
