"""Runs a command on the stand-in: `python -m tests.null_gpu SITE COMMAND...`. SITE holds torch's CUDA wheel."""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

from tests.null_gpu import build

HERE = Path(__file__).parent


def main(site, *command):
    site = Path(site).resolve()
    with tempfile.TemporaryDirectory() as scratch:
        build.nvml(Path(scratch))
        variables = {
            "LD_PRELOAD": str(build.cuda(Path(scratch), site)),
            "LD_LIBRARY_PATH": scratch,
            "TRITON_LIBCUDA_PATH": scratch,
            "PYTHONPATH": os.pathsep.join(map(str, (HERE / "site", site))),
            "NULL_GPU_SCRATCH": scratch,
            "TORCHINDUCTOR_DETERMINISTIC": "1",  # as an agent has it for its workers
            "PYTORCH_NVML_BASED_CUDA_CHECK": "1",  # likewise
            # Kernels are tuned by their timings, which are made up here. No real GPU's run may find them.
            "TORCHINDUCTOR_CACHE_DIR": str(site / "cache/inductor"),
            "TRITON_CACHE_DIR": str(site / "cache/triton"),
        }
        environment = os.environ | variables
        environment.pop("PYTHONDONTWRITEBYTECODE", None)
        return subprocess.run(command, env=environment).returncode


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
