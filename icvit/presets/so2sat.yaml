# So2Sat LCZ42, version 2.
model: {patch_size: 8, image_size: 32}
finetune:
  keep: best
  augment: {area: [1, 1], aspect: [1, 1], flips: true, turns: true}
