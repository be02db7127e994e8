# A baseline. One convolution over all channels.
encoder: {fusion: early}
