"""The checkpoint format and its tiers. Only `load`, `saver` and `snapshot` import torch."""
