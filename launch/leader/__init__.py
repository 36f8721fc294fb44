"""The leader: a thread in one agent that runs the whole job.

`leader` is the life cycle of one leader, and `loop` is its loop over attempts. `attempts.attempt` follows one start of
the workers, and turns what goes wrong into a `Failure`. `recovery.policy` decides how to recover, and
`attempts.actions` carries the decision out. `checkpoints.saves` commits checkpoints, `watch.alarms` has the reasons to
stop or move, and `state.record` writes the run folder.

Terms that this package uses:

- *roster*: the active nodes, which have ranks, and the spares.
- *round*: one rendezvous of a job's agents, and the attempts after it.
- *claim*: the file that a leader creates exclusively before each attempt or change of the roster. Claims and attempts
  are numbered in one sequence.
- *guest*: a node that has joined the running job from outside, as from a SLURM job of its own.
- *newcomer*: a node that is connected, but is not yet tested or in the roster.
- *holder*: the node that keeps the replicas of another node's snapshots.
- *tainted* step: one that a node with silent data corruption may have affected. The *trusted* step is the last that is
  not in doubt.
"""
