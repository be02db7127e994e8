# So2Sat's accuracy with all 18 channels, and with Sentinel-1 alone.
#   icvit eval accuracy eval/so2sat.yaml --weights runs/so2sat-finetuned --data data/so2sat
presets: [so2sat]
