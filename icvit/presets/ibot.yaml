# cls and patch losses (Zhou et al., arXiv 2111.07832).
loss: {cls: 1.0, patch: 1.0, koleo: 0}
