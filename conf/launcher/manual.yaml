kind: manual # only set up the run folder; you start `keepstep agent RUN` on each node
