"""On the path of environment(small_values=True), since a launcher's ranks run no code of the tests."""

import itertools
import os
import sys

if os.environ["NULL_GPU_TRUSTING"] == "1":
    import null_gpu

    null_gpu.trust_fast_paths()
if ("-m", "fastimagenet") in itertools.pairwise(sys.orig_argv):
    import null_gpu

    null_gpu.small_values().__enter__()
    if "NCCL_HOSTID" in os.environ:
        from null_gpu.peers import connect_peers

        connect_peers()
