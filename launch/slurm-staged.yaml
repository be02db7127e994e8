# Eight nodes, each of which copies the shards that it reads to its own disk.
presets: [slurm.yaml]
nodes: 8
stage:
  folder: $TMPDIR/icvit
  gb: 500
