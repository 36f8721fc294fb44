"""The optimizers (`adamw`, `muon`, or a user's own through `custom`), their `groups`, and the rate's `schedule`."""
