"""On the path of environment(small_values=True), since a launcher's ranks run no code of the tests."""

import itertools
import sys

if ("-m", "fastimagenet") in itertools.pairwise(sys.orig_argv):
    import null_gpu

    null_gpu.small_values().__enter__()
