# The groups of config.yaml, with no defaults. Composed with a command's groups, it has only the keys that their files set.
defaults:
  - model: null
  - adapter: null
  - data: null
  - optim: null
  - parallel: null
  - precision: null
  - checkpoint: null
  - launcher: null
  - hardware: null
