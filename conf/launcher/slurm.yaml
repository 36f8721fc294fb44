kind: slurm # submit a job and return
