"""`keepstep.attach`: a session for a user's own loop, whose state is any objects with a `state_dict`.

`session` has the calls, and `link` what they do within a run. `state` saves and restores the objects, with `optimizers`
and `variables` for those kinds, and `loop_state` the rest. `data` resumes a data loader, `generators` holds the random
state, and `ddp` makes DistributedDataParallel repeatable. `forgotten` looks for state that is not attached, among what
`finding` lists, and `evidence` gathers what a resume is checked by, with `loop_watch` and `loop_source`. `new_settings`
applies what new arguments change. `metrics` checks the script's numbers, `updates` follows its optimizers' steps, and
`pace` times them.
"""
