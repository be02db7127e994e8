# DC-ViT's single-channel iBOT pretraining. That paper gives no settings, so these are icvit's.
#   icvit pretrain pretrain/ibot.yaml --data data/hpa --out runs/ibot-hpa
#   icvit pretrain pretrain/ibot.yaml --data data/jumpcp --out runs/ibot-jumpcp
presets: [ibot]
