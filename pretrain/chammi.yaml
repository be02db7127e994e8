# IC-ViT on the Train rows of CHAMMI's three sources. The paper's average of WTC and HPA after finetuning is 72.54;
# we have not measured it.
#   icvit pretrain pretrain/chammi.yaml --data data/chammi --out runs/chammi
presets: [chammi]
