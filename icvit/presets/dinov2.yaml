# The default objective: cls and patch losses with KoLeo (Oquab et al., arXiv 2304.07193).
loss: {cls: 1.0, patch: 1.0, koleo: 0.1}
