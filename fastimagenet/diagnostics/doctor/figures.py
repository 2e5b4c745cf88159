"""What the doctor measures. Ranks move in step, so a speed is the slowest rank's, times the number of ranks."""

from dataclasses import dataclass, field
from typing import NamedTuple

from fastimagenet.recipe import Phase


@dataclass(frozen=True)
class Machine:
    """A machine's hardware, limits and versions, as one rank sees them."""

    host: str
    device: str
    on_gpu: bool
    processes: int  # on this machine
    workers: int  # loader threads a process
    cores: int  # that the machine has
    affinity: int
    quota: float | None  # in cores
    memory: int  # bytes
    file_system: str | None  # the store's
    versions: dict[str, str]
    capability: tuple[int, int] | None = None  # the GPU's
    architectures: list[str] = field(default_factory=list)  # that torch has kernels for

    @property
    def allowed(self) -> float:
        """The cores that the job may use."""
        return min(self.affinity, self.quota or self.affinity)


class Disk(NamedTuple):
    """Images/s that one stored size can be read at."""

    cold: float | None  # past the page cache; None where the file system has no way past it
    now: float  # with as much of it cached as there was
    warm: float
    nbytes: int


@dataclass(frozen=True)
class Speeds:
    """The speeds of one shape, in images/s over all ranks. Those that need an absent DATA or recipe are None."""

    phase: Phase
    disk: Disk | None = None
    loaders: list[float] = field(default_factory=list)  # each rank's own
    models: list[float] = field(default_factory=list)
    host: float | None = None  # at which the slowest rank's host could launch the work of its GPU
    captured: bool = False  # whether the steps ran as CUDA graphs
    all_reduce: float | None = None
    together: float | None = None
    waiting: float = 0.0  # the share of `together`'s time
    validation_seconds: float = 0.0
    batch_tried: int | None = None  # where the recipe's would have taken too long

    @property
    def loader(self) -> float | None:
        return min(self.loaders) * len(self.loaders) if self.loaders else None

    @property
    def model(self) -> float | None:
        return min(self.models) * len(self.models) if self.models else None


@dataclass(frozen=True)
class Prediction:
    """Seconds over the whole recipe."""

    start: float
    training: float  # with the store in memory
    disk: float  # what reading it adds
    validation: float
    # What each part would take alone, and how much of `training` goes to waiting.
    loaders: list[float]
    models: list[float]
    waiting: float
    exposed_all_reduce: float
    host_bound: float  # the model's time at the shapes where the host sets its pace
    images: int

    @property
    def total(self) -> float:
        return self.start + self.training + self.disk + self.validation


class Check(NamedTuple):
    name: str
    ok: bool
    text: str


class Finding(NamedTuple):
    bottleneck: str  # cores, disk, loader, rank, network, host-bound or model
    evidence: str
    remedy: str
