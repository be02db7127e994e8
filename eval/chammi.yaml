# CHAMMI as the papers' code scores it: cosine 1-NN. IC-ViT's paper speaks of a linear classifier, so try those too.
#   icvit eval chammi eval/chammi.yaml --weights runs/chammi-finetuned --data data/chammi
#   icvit eval chammi eval/chammi.yaml --weights runs/chammi-finetuned --data data/chammi --classifier sgd
#   icvit eval chammi eval/chammi.yaml --weights runs/chammi-finetuned --data data/chammi --classifier linear
presets: [chammi]
