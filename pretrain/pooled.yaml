# IC-ViT on JUMP-CP and CHAMMI together, mixed by size. The paper's JUMP-CP result after finetuning is 85.69; we have
# not measured it. It gives no batch size or length for this run.
#   icvit pretrain pretrain/pooled.yaml --data data/jumpcp --data data/chammi --out runs/pooled
presets: [jumpcp.yaml, chammi.yaml]
