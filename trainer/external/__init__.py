"""External models: those from transformers, and a user's own. Nothing here knows of parallelism.

`building` makes the module with no memory for its weights, and `wrapper` gives it the interface of our decoder. `trial`
runs it at launch to see how it behaves, and `survey` sums up the findings. `source` reads its pretrained weights,
and `random_weights` draws new ones. `adapter` adds LoRA, and `plan` reads the model's plan for tensor parallelism.
"""
