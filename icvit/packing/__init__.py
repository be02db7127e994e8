"""From the user's files to shards.

A listing (`folders`, `manifests`, `benchmarks`) names the images as `entries.Entry` objects and reads no pixels. `pack`
takes any listing through `survey` (headers), `plan` (samples and shards) and `writer` (pixels). `reader` gives them
`(C, H, W)` from the `raster.Raster` objects that a file format (`tiff`, `pictures`, `arrays`, `ome_zarr`) opens.
"""
