# One node of 8 GPUs. Copy this file and fill in your cluster's names; docs/clusters.md lists every key.
partition: null
account: null
nodes: 1
gpus_per_node: 8
cpus_per_task: 10 # for each GPU
time: 24:00:00 # of each start; a run that needs longer saves and requeues
