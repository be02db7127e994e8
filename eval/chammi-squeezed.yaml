# CHAMMI with ChaMAEViT's input: the whole image squeezed into the square, which differs for Allen.
#   icvit eval chammi eval/chammi-squeezed.yaml --weights runs/chamaevit --data data/chammi
presets: [chammi]
input: {fit: squeeze}
