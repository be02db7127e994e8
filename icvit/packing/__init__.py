"""From the user's files to shards.

A listing (`listings`, `benchmarks`) names the images as entries and reads no pixels. `pack` takes it through `survey`
(headers), `plan` (samples and shards) and `writer` (pixels). `reader` makes `(C, H, W)` of what one of `readers` opens.
"""
