# So2Sat LCZ42, version 2.
pretrain:
  data: {normalize: dataset}
  model: {patch_size: 8, image_size: 32}
finetune:
  data: {normalize: dataset}
  model: {patch_size: 8, image_size: 32}
  keep: best
  augment: {area: [1, 1], aspect: [1, 1], flips: true, turns: true}
  distort: {slide: 0}
  mix: {strength: 0}
eval:
  input: {max_size: 32}
  partial: [vh_real, vh_imag, vv_real, vv_imag, vh_lee, vv_lee, cov_real, cov_imag]  # Sentinel-1, without B2 to B12
