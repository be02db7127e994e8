# In no paper. Frozen encoders compared with 1%, 10% and all of the labels.
#   icvit eval linear eval/few-shot.yaml jumpcp --weights runs/jumpcp --weights runs/pooled --data data/jumpcp
fractions: [0.01, 0.1]
