# A baseline. Each channel's filter is generated from a learned code.
encoder: {fusion: hypernet}
