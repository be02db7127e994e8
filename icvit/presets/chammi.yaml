# CHAMMI. It has no validation split, so a finetuning run keeps its last weights.
pretrain:
  data: {normalize: dataset, fit: crop}
finetune:
  data: {normalize: dataset, fit: crop}
  keep: last
  classifier: {kind: proxy, temperature: 0.07}
  loss: {sources: sum}
  augment: {area: [0.8, 1.0], area_of: image, aspect: [0.9, 1.1], flips: true, turns: false}
  distort: {slide: 0, warp: 0.2}
  mix: {strength: 0}
eval:
  input: {max_size: 224, fit: crop, interpolation: bilinear}
  features: {mean_patch: false, channels: concat}  # a frozen encoder's cls token of each channel
