"""Engines, which distribute the model and its optimizer over the ranks. `engine` is the interface; `engines` picks one.

`zero3` runs on DeepSpeed. `native` runs on torch, over `replicas` (DDP) or a `mesh` (FSDP2, `tensor`, `pipeline`,
`experts`). All use `blocks` (activation checkpointing, torch.compile), `precision`, `routers`, and `meters` (timing,
and the origin of a NaN).
"""
