model: {width: 384, depth: 12, heads: 6, patch_size: 8}
