"""Lets Axolotl train on several CPU ranks. Without it, each rank puts the model on a GPU."""

import os

from axolotl.integrations.base import BasePlugin
from transformers import set_seed


class OnCpu(BasePlugin):
    def load_datasets(self, cfg, preprocess=False):  # pre_model_load comes too late
        cfg.device_map = None
        os.environ["ACCELERATE_USE_CPU"] = "true"  # else each rank trains alone
        set_seed(cfg.seed)  # Axolotl draws the adapter before its Trainer sets the seed, so no two runs would agree
