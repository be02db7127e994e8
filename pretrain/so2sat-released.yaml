# The So2Sat run that IC-ViT's repository documents: DINO on two global crops. Unlike that code, icvit standardises the
# channels and clips no radar values.
#   icvit pretrain pretrain/so2sat-released.yaml --data data/so2sat --out runs/so2sat-released
presets: [dino-paper, so2sat]
epochs: 201
batch_size: 1024
crops: {local_count: 0}
