# IC-ViT on So2Sat, as its paper describes it. Its result after finetuning is 67.41; we have not measured it.
#   icvit pretrain pretrain/so2sat.yaml --data data/so2sat --out runs/so2sat
presets: [so2sat]
