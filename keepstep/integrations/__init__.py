"""The calls that attach a script, and the adapters for frameworks.

`attach` and `trainers` have the public calls, and `hooks` makes them for a script that does not. `transformers`,
`lightning` and `deepspeed` are the adapters, each with the framework's state beside it. `zero` knows where DeepSpeed
keeps each weight, and `attributes` saves an object that has no `state_dict`.
"""
