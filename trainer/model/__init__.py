"""The decoder and its loss. Nothing here knows of parallelism.

`decoder` is the model, built on `attention` and `norm`. `loss` computes the cross-entropy. `init` draws new weights.
`lora` and `nf4` add LoRA and QLoRA. Hugging Face's format (`hf`) is read by `stored` and `pretrained`.
"""
