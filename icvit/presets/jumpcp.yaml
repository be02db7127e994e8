# JUMP-CP, plate BR00116991.
pretrain:
  data: {normalize: dataset}
finetune:
  data: {normalize: dataset}
  keep: best
  augment: {area: [1, 1], aspect: [1, 1], flips: false, turns: false}
  distort: {slide: 0, pad: 32, rotate: 0.5, defocus: 0.5, holes: 0.5}
  mix: {strength: 0}
eval:
  input: {max_size: 224}
  partial: [mito, agp, rna, er, dna]  # fluorescence, without high_zbf, low_zbf and brightfield
