"""Models that are not our decoder: those of transformers, and a user's own. Nothing here knows of parallelism.

`building` makes the module with no memory for its weights, and `wrapper` gives it the interface of our decoder.
`trial` runs it at launch, to see how it behaves, and `survey` sums that up. `weights` fills it, from `source` or by
`drawing` them. `adapter` adds LoRA, `plan` reads its plan for tensor parallelism, and `export` writes it out.
"""
