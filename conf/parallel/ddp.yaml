kind: ddp # every rank holds the whole model
