# A baseline. A filter per channel, summed with learned weights.
encoder: {fusion: depthwise}
