"""Cluster files: which machines, and how to reach them."""

import ipaddress
import os
import re
import tomllib
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, ValidationError, field_validator, model_validator

from fastimagenet.distributed.ranks import DEFAULT_TIMEOUT
from fastimagenet.errors import UserError, did_you_mean
from fastimagenet.launchers.job import DEFAULT_RESTARTS

MAX_FILE_BYTES = 1 << 20
# The launching shell's settings for these reach every node.
FORWARDED_PREFIXES = ("NCCL_", "TORCH_NCCL_", "GLOO_", "FI_")
_SECRET = re.compile("SECRET|TOKEN(?!IZ)|PASSWORD|CREDENTIAL|(ACCESS|API|PRIVATE)_?KEY", re.IGNORECASE)


def _is_secret(name: str, value: str) -> bool:
    return bool(_SECRET.search(name) or re.search(r"://[^/\s]*:[^/\s]*@", value))


def _matching(pattern: str, expected: str) -> AfterValidator:
    def check(text: str) -> str:
        if not re.fullmatch(pattern, text):
            raise ValueError(f"{text!r} is not {expected}")
        return text

    return AfterValidator(check)


# ssh hands a host's name to a shell where the user's config has a ProxyCommand, so quoting it would not be enough.
HostName = Annotated[
    str, _matching(r"[\w\[][\w.@:%\[\]-]*", "a host: write name, user@name, an address or an ssh alias")
]
Word = Annotated[str, _matching(r"\w[\w.,:+-]*", "one plain word")]


class Cluster(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", strict=True, allow_inf_nan=False)

    gpus: int | None = Field(None, ge=1)  # on each machine; with neither this nor procs, all that it has
    procs: int | None = Field(None, ge=1, le=1024)  # CPU processes on each machine
    port: int = Field(29400, ge=1024, le=65535)
    max_restarts: int = Field(DEFAULT_RESTARTS, ge=0, le=1000)
    env: dict[str, str] = {}

    @field_validator("env", mode="before")
    @classmethod
    def _plain_settings(cls, settings: Any) -> Any:
        if not isinstance(settings, dict):
            return settings
        for name in settings:
            if not re.fullmatch(r"[A-Za-z_]\w*", name):
                raise ValueError(f"{name!r} is not the name of a variable")
            if _is_secret(name, str(settings[name])):
                raise ValueError(
                    f"{name} looks like a credential, and these are written to scripts. Set it on the nodes"
                )
        return {name: str(each) for name, each in settings.items()}

    @model_validator(mode="after")
    def _one_kind_of_process(self) -> Self:
        if self.gpus and self.procs:
            raise ValueError("gpus and procs exclude each other, since procs trains on the CPU. Keep one")
        return self

    def processes(self) -> int | None:
        """Return the number of processes on all machines, if the file says."""
        each = self.gpus or self.procs
        return each and each * getattr(self, "nodes", 1)

    def environment(self) -> dict[str, str]:
        forwarded = {name: value for name, value in os.environ.items() if name.startswith(FORWARDED_PREFIXES)}
        return {name: value for name, value in forwarded.items() if not _is_secret(name, value)} | self.env


class OneMachine(Cluster):
    kind: Literal["one-machine"]


class OverSsh(Cluster):
    ssh_options: list[str] = []
    wait_seconds: int = Field(DEFAULT_TIMEOUT, ge=1)  # for a machine that does not answer


class Ssh(OverSsh):
    kind: Literal["ssh"]
    hosts: list[HostName] = Field(min_length=1, max_length=1024)
    command: list[str] = Field(["fastimagenet"], min_length=1)
    address: HostName | None = None

    @field_validator("hosts")
    @classmethod
    def _each_once(cls, hosts: list[str]) -> list[str]:
        if len(set(hosts)) < len(hosts):
            raise ValueError("a host is listed twice. List each once")
        return hosts


class Slurm(Cluster):
    kind: Literal["slurm"]
    port: int = Field(0, ge=0, le=65535)  # by default from the job's id, since jobs may share a node
    nodes: int = Field(ge=1)
    cpus: int = Field(ge=1)  # on each node
    time: Annotated[str, _matching(r"(\d+-)?\d+(:\d+){0,2}", 'a time limit, such as "2:00:00"')]
    partition: Word | None = None
    account: Word | None = None
    signal_seconds: int = Field(120, ge=1, le=65535)
    sbatch_options: list[Annotated[str, _matching(r"--[a-z-]+(=[^\s'\"\\#]+)?", "an option such as --mem=0")]] = []
    srun_options: list[Annotated[str, _matching(r"--[a-z][a-z-]*(=.+)?", "an option such as --mpi=none")]] = []
    setup: list[str] = []  # the user's own shell lines
    command: list[str] | None = Field(None, min_length=1)

    def seconds(self) -> float:
        """Return the time limit. Slurm's forms are M, M:S, H:M:S, D-H, D-H:M and D-H:M:S, and 0 is no limit."""
        days, _, clock = self.time.rpartition("-")
        numbers = [int(each) for each in clock.split(":")]
        units = (3600, 60, 1) if days or len(numbers) == 3 else (60, 1)
        return 86400 * int(days or 0) + sum(n * unit for n, unit in zip(numbers, units, strict=False)) or float("inf")

    @model_validator(mode="after")
    def _can_run(self) -> Self:
        if not (self.gpus or self.procs):
            raise ValueError("Slurm has to be told how many GPUs to allocate. Add gpus, or procs for CPUs")
        if self.seconds() < self.signal_seconds + 120:  # Slurm may signal a minute early
            raise ValueError(
                f"Slurm reads time = {self.time!r} as {self.seconds():g} seconds, so the job would only requeue. "
                'Make it at least 2 minutes more than signal_seconds; two hours are "2:00:00"'
            )
        return self


class Ec2(OverSsh):
    kind: Literal["ec2"]
    region: Word
    instance_type: Word
    nodes: int = Field(ge=1, le=1024)
    key_name: str
    ssh_from: str
    instance_profile: str
    max_hours: float | None = Field(None, ge=0.5, le=24 * 30)
    reservation: (
        Annotated[str, _matching(r"cr-[0-9a-f]+", "a reservation's id, such as cr-0123456789abcdef0")] | None
    ) = None
    capacity_wait_minutes: float = Field(10, ge=0, le=60 * 24 * 7)
    spot: bool = False
    price_per_hour: float | None = Field(None, gt=0)
    subnet: list[Word] = []
    public_ip: bool = True
    paid_transfer: bool = False
    efa: bool = True
    nvme: bool = True
    disk_gb: int = Field(500, ge=8)
    ami: Word | None = None
    user: Word = "ubuntu"
    python: str | None = None
    image_torch: bool = False

    @field_validator("ssh_from")
    @classmethod
    def _a_range(cls, text: str) -> str:
        return str(ipaddress.IPv4Network(text, strict=False))

    @model_validator(mode="after")
    def _can_run(self) -> Self:
        if not (self.max_hours or self.reservation):
            raise ValueError("max_hours is missing. Add it, so that the machines end themselves")
        if self.image_torch and not self.python:
            raise ValueError("image_torch needs `python`. Set that to the path of the image's Python that has torch")
        return self


KINDS: dict[str, type[Cluster]] = {"one-machine": OneMachine, "ssh": Ssh, "slurm": Slurm, "ec2": Ec2}


def load_cluster(path: Path) -> Cluster:
    if path.stat().st_size > MAX_FILE_BYTES:
        raise UserError(f"{path} is over 1 MiB, too large for a cluster file. Start from one in launch/.")
    try:
        keys = tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except UnicodeDecodeError:
        raise UserError(f"{path} is not UTF-8 text. Save it again with the encoding UTF-8.") from None
    except (ValueError, RecursionError) as error:
        raise UserError(f"{path} is not valid TOML: {error}. Start from a file in launch/.") from None
    kind = KINDS.get(str(keys.get("kind")))
    if kind is None:
        problem = 'kind is missing. Add a line such as kind = "ssh", above any line in brackets.'
        if "kind" in keys:
            problem = f"kind cannot be {keys['kind']!r}.{did_you_mean(str(keys['kind']).lower(), KINDS)}"
        raise UserError(f"{path}: {problem} The kinds are {', '.join(KINDS)}.")
    keys |= {key: [keys[key]] for key in ("command", "subnet") if isinstance(keys.get(key), str)}
    if misplaced := [key for key in kind.model_fields if isinstance(keys.get("env"), dict) and key in keys["env"]]:
        raise UserError(f"{path}: {misplaced[0]} stands below [env], which makes it a variable. Move it above.")
    try:
        return kind.model_validate(keys)
    except ValidationError as error:
        raise UserError("\n".join(f"{path}: {_explain(each, kind)}" for each in error.errors())) from None


def _explain(problem: Any, kind: type[Cluster]) -> str:
    key = str(problem["loc"][0]) if problem["loc"] else ""
    if problem["type"] == "extra_forbidden":
        if others := [name for name, other in KINDS.items() if key in other.model_fields]:
            return f"{key} is a key only where kind is {' or '.join(others)}. Remove it, or change the kind."
        return f"unknown key {key!r}.{did_you_mean(key.lower(), kind.model_fields)}"
    if problem["type"] == "string_type" and not isinstance(problem["input"], list | dict):
        return f"{key} must be text. Put {problem['input']} in quotes."
    if problem["type"] == "missing":
        return f"{key} is missing. Add it; the files in launch/ explain every key."
    return f"{key}{': ' * bool(key)}{problem['msg'].removeprefix('Value error, ')}."
