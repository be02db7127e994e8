# IC-ViT on JUMP-CP (arXiv 2503.09826). The paper gives the objective, the backbone, 100 epochs and a batch of 128:
# all are the defaults. Its result after finetuning is 83.41; we have not measured it.
#   icvit pretrain pretrain/jumpcp.yaml --data data/jumpcp --out runs/jumpcp
presets: [jumpcp]
