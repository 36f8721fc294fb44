kind: kubernetes # submit a Job and return
