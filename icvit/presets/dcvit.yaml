# Decoupled self-attention and decoupled aggregation. Sampling, masking and losses stay those of the other preset.
encoder: {dsa: true}
pooling: {kind: dag, within: abmil, across: max}
