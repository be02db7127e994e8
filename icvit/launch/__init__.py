"""`icvit launch`: checking commands, submitting them through submitit, and running them on the nodes."""
