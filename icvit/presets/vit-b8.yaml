model: {width: 768, depth: 12, heads: 12, patch_size: 8}
