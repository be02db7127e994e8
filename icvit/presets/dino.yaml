# The cls loss alone, with no masks (Caron et al., arXiv 2104.14294).
loss: {cls: 1.0, patch: 0, koleo: 0}
