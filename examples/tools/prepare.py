"""Writes a tiny random Llama to `model`, and 48 chats to `data`."""

import json
from pathlib import Path

import transformers

transformers.set_seed(0)
tokenizer = transformers.AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
shape = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2}
tokens = {name: getattr(tokenizer, name) for name in ("bos_token_id", "eos_token_id", "pad_token_id")}
config = transformers.LlamaConfig(vocab_size=len(tokenizer), attention_dropout=0.1, **shape, **tokens)
transformers.LlamaForCausalLM(config).save_pretrained("model")
tokenizer.save_pretrained("model")

Path("data").mkdir(exist_ok=True)
with open("data/train.jsonl", "w") as file:
    for number in range(48):
        question = {"role": "user", "content": f"What is twice {number}?"}
        answer = {"role": "assistant", "content": f"It is {2 * number}."}
        print(json.dumps({"messages": [question, answer]}), file=file)
