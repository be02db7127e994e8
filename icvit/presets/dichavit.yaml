# Diverse channel sampling and two diversity losses (Pham and Plummer, arXiv 2405.16419), weighted as for So2Sat.
encoder: {channel_init: orthonormal}
sampling: {kind: dcs, temperature: 0.1}
loss: {channel_diversity: 0.001, token_diversity: 0.1, token_pairs: [0.5, 4]}
