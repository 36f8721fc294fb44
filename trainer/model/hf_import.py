"""Imports transformers' models without the noise that comes with them."""

import importlib
import logging
import os


def quietly() -> None:
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    before = logging.root.manager.disable
    logging.disable(logging.WARNING)  # they import torchao, which complains of each optional kernel that it lacks
    importlib.import_module("transformers.modeling_utils")
    logging.disable(before)
