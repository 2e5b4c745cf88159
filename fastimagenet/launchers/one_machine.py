"""Several processes on this machine."""

from collections.abc import Sequence

from fastimagenet.cpus import available_cpus


def torchrun_arguments(processes: int, command: Sequence[str]) -> list[str]:
    """torchrun's arguments for running `fastimagenet COMMAND` as `processes` ranks."""
    # The loopback address, since a machine's own name often fails to resolve.
    rendezvous = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    return [*rendezvous, f"--nproc-per-node={processes}", "--module", "--", "fastimagenet", *command]


def worker_environment(processes: int, on_gpus: bool) -> dict[str, str]:
    # Beside a GPU the cores belong to the loader; torch's own threads would only spin on them.
    threads = 1 if on_gpus else max(1, available_cpus() // processes)
    return {"OMP_NUM_THREADS": str(threads)}
