"""The product's command line on the null GPU, with `small_values` and its fast paths taken on trust."""

import os
import sys

import null_gpu
from fastimagenet.cli.app import main

if __name__ == "__main__":
    if not null_gpu.is_loaded():
        if reason := null_gpu.unavailable():
            sys.exit(f"Error: {reason}.")
        rank = int(os.environ.get("LOCAL_RANK", 0))
        gpus = int(os.environ.get("LOCAL_WORLD_SIZE", rank + 1))
        environment = null_gpu.environment(gpus=gpus, local_rank=rank, small_values=True)
        os.execve(sys.executable, [sys.executable, "-m", "null_gpu", *sys.argv[1:]], environment)
    null_gpu.trust_fast_paths()
    with null_gpu.small_values():
        main()
