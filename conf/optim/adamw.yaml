kind: adamw # AdamW for all weights
