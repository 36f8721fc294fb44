kind: fp32 # everything in fp32
