# @package _global_
# Any causal language model of transformers, from model.source. Unless model.init=random, the settings suit fine-tuning.
model: {name: transformers, implementation: transformers}
data:
  tokenizer: model
  seq_len: 1024
train:
  global_batch: ${if_pretrained:0,24}
optim:
  lr: ${if_pretrained:2.0e-5,1.0e-3}
  weight_decay: ${if_pretrained:0.0,0.1}
