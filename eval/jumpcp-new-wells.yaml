# In no paper. The published split has the same wells on both sides; this scores a frozen encoder on unseen wells.
#   icvit eval knn eval/jumpcp-new-wells.yaml --weights runs/jumpcp --data data/jumpcp
presets: [jumpcp]
group: well_loc
folds: 5
