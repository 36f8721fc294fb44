kind: muon # Muon for the blocks' matrices, and AdamW for the rest
