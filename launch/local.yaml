# Two processes on this machine, through submitit and without Slurm. For GPUs, set gpus_per_node in place of tasks_per_node.
executor: local
tasks_per_node: 2
cpus_per_task: 1
time: 7-00
