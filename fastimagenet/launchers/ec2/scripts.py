"""What new instances run: a script to end themselves in time, and one to install the packages that a job needs."""

import logging
import math
import shlex
import time
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from importlib import metadata

from fastimagenet.errors import UserError, first_line, require, some_of
from fastimagenet.launchers.code import REQUIRED
from fastimagenet.launchers.config import Ec2

log = logging.getLogger(__name__)

DEFAULT_INDEX = "https://pypi.org/simple/"
IMAGE_PYTHON = (3, 12)  # of the default image, Ubuntu 24.04
IMAGE_GLIBC = 39
FROM_THE_IMAGE = ("torch", "torchvision")  # with image_torch
CODE = "fastimagenet-code"  # this and the next two are in the home folder
ENVIRONMENT = "fastimagenet-env"
SCRATCH = "fastimagenet-scratch"
# A job creates this when it is over and RUN is on S3, and the machine then ends itself.
OVER_MARK = "/var/tmp/fastimagenet-over"
# A launcher keeps touching this. Without that and without a job, the machine ends itself after IDLE_MINUTES.
WANTED_MARK = "/var/tmp/fastimagenet-wanted"
IDLE_MINUTES = 10
LOCAL_RUN = "run"  # in the home folder, for a RUN that is not on S3
FIRST_ADDRESS = "fastimagenet-first"  # a file beside it; see Job.first_address_file
# Starts a line of the installation's output that the launcher shows.
WARNING_MARK = "fastimagenet-warning "
# EBS volumes are NVMe devices too, but have another name here.
INSTANCE_DISKS = "/dev/disk/by-id/nvme-Amazon_EC2_NVMe_Instance_Storage_*"
NVME_MOUNT = "/mnt/fastimagenet"
# A scheduled shutdown blocks ssh logins for its last five minutes, so it only backs up the service.
BACKSTOP_MINUTES = 10


def user_data(cluster: Ec2, deadline: float) -> str:
    """Run as root at first boot. Shutting down terminates the instance, whatever has become of the launcher."""
    idle_minutes = max(IDLE_MINUTES, math.ceil(2 * cluster.wait_seconds / 60))
    return f"""#!/bin/bash
shutdown -h +{math.ceil((deadline - time.time()) / 60) + BACKSTOP_MINUTES}
cat > /usr/local/sbin/fastimagenet-end <<'END'
is_over() {{ [ -n "$(find {OVER_MARK} -mmin +1 2> /dev/null)" ]; }}
first_is_up() {{
  first=$(cat ~{cluster.user}/{FIRST_ADDRESS} 2> /dev/null) && [ -n "$first" ] &&
    timeout 5 /bin/bash -c ': < "/dev/tcp/$0/22"' "$first" 2> /dev/null
}}
is_abandoned() {{
  # This script is as old as the first boot. The first machine keeps a run for `launch stop`, unless it is lost.
  [ -z "$(find "$0" {WANTED_MARK} {OVER_MARK} -mmin -{idle_minutes} 2> /dev/null)" ] &&
    {{ pgrep -f 'fastimagenet launch node run' > /dev/null; [ $? = 1 ]; }} &&
    {{ [ ! -e ~{cluster.user}/{LOCAL_RUN}/run.json ] || first_is_up; }}
}}
until [ "$(date +%s)" -ge {round(deadline)} ] || is_over || is_abandoned; do sleep 10; done
shutdown -h now
END
cat > /etc/systemd/system/fastimagenet-end.service <<'END'
[Service]
ExecStart=/bin/sh /usr/local/sbin/fastimagenet-end
Restart=on-failure
[Install]
WantedBy=multi-user.target
END
systemctl enable --now --no-block fastimagenet-end.service
"""


def python_on_instances(cluster: Ec2) -> str:
    return cluster.python or f"{ENVIRONMENT}/bin/python"


def install_script(cluster: Ec2, stages_on_nvme: bool) -> str:
    """Unpacks the package from stdin, and installs what it needs. It can be run again after a broken connection."""
    python = shlex.quote(python_on_instances(cluster))
    pip = shlex.join(["env", *map("=".join, _pip_settings(cluster).items())]) + f" {python} -m pip install --quiet"
    steps = [_START, f"python={shlex.quote(cluster.python or 'python3')}", _FIND_PYTHON, _COMPILERS]
    if not cluster.python:
        steps.append(f"python3 -m venv {ENVIRONMENT} || {{ add_packages && python3 -m venv {ENVIRONMENT}; }}")
    if cluster.image_torch:
        problem = f"image_torch is set, but {cluster.python} lacks {' or '.join(expected_in_image())}."
        steps.append(f"{pip} --no-index --no-deps {shlex.join(expected_in_image())} || fail {shlex.quote(problem)}")
    steps.append(f"patiently {pip} {shlex.join(_to_install(cluster))}")
    return "\n".join([*steps, *[_NVME] * stages_on_nvme])


_START = f"""set -e
# An earlier attempt goes on after its connection has broken.
exec 9> {CODE}.lock
flock 9
mkdir -p {CODE}
tar -xzf - --no-same-owner -C {CODE}
as_root() {{ if [ "$(id -u)" = 0 ]; then "$@"; else sudo -n "$@"; fi; }}
warn() {{ echo "{WARNING_MARK}$1"; }}
fail() {{ echo "$1" >&2; exit 1; }}
patiently() {{ "$@" || {{ sleep 10; "$@"; }} || {{ sleep 30; "$@"; }}; }}
# ssh gets in before the image has mounted its disks and started the GPUs' fabric manager.
timeout 600 systemctl is-system-running --wait > /dev/null 2>&1 || true"""


_FIND_PYTHON = (
    'command -v "$python" || fail "The image has no $python. Set python to the full path of one that it has."'
)


# Triton builds its launcher with gcc and Python.h, and torch.compile needs g++.
_COMPILERS = """add_packages() {
  if command -v apt-get > /dev/null; then
    apt="as_root env DEBIAN_FRONTEND=noninteractive apt-get -q -o DPkg::Lock::Timeout=300"
    $apt update || true
    $apt install -y gcc g++ python3-dev python3-venv
  else
    as_root dnf install -y gcc gcc-c++ python3-devel
  fi
}
can_compile() {
  headers=$("$python" -c 'import sysconfig; print(sysconfig.get_path("include"))') &&
    [ -f "$headers/Python.h" ] && command -v gcc && command -v g++
}
can_compile || { add_packages && can_compile; } ||
  warn "gcc, g++ or Python.h could not be installed, so Triton's kernels and --compile will not work."
"""


# Some images mount the disks themselves. Otherwise the first blank one is formatted, and never one that holds anything.
_NVME = f"""nvme_folder() {{
  disks=$(for link in {INSTANCE_DISKS}; do [ ! -e "$link" ] || readlink -f "$link"; done | sort -u)
  for disk in $disks; do
    lsblk -nro MOUNTPOINT "$disk" | grep -m 1 '^/.' && return
  done
  for disk in $disks; do
    if lsblk -nro TYPE,FSTYPE,PTTYPE "$disk" | xargs | grep -qx disk; then
      as_root mkfs.ext4 -q -m 0 -E nodiscard "$disk" >&2 && as_root mkdir -p {NVME_MOUNT} &&
        as_root mount -o noatime "$disk" {NVME_MOUNT} && echo {NVME_MOUNT} && return
    fi
  done
  return 1
}}
folder=$(nvme_folder)/{SCRATCH} && as_root mkdir -p "$folder" && as_root chown "$(id -u)" "$folder" &&
  ln -sfn "$folder" {SCRATCH} || warn "No NVMe disk could be used, so the data is staged on the root disk."
"""


def check_requirements(cluster: Ec2, architecture: str) -> None:
    settings = _pip_settings(cluster)
    wanted = _to_install(cluster)
    if settings.get("PIP_NO_INDEX"):
        return
    try:
        lacking = _not_on_the_index(wanted, settings, architecture, knows_python=not (cluster.ami or cluster.python))
    except Exception as error:  # unearth passes on the errors of whichever HTTP library it uses
        log.warning("Cannot check that the packages can be installed: %s.", first_line(error))
        return
    problem = (
        f"The instances install the versions that this machine has, and their package index lacks {some_of(lacking)}. "
        "Install a released version here, or name an index that has it as PIP_EXTRA_INDEX_URL under [env]. To use an "
        "image's own torch, set `ami`, `python` and `image_torch = true`."
    )
    if lacking and not cluster.python:
        raise UserError(problem)
    if lacking:
        log.warning("%s Going on, since that Python may have it already.", problem)


def _not_on_the_index(
    wanted: list[str], settings: Mapping[str, str], architecture: str, knows_python: bool
) -> list[str]:
    unearth = require("unearth", "aws", "this check")
    machine = {"arm64": "aarch64"}.get(architecture, architecture)
    platforms = [f"manylinux_2_{minor}_{machine}" for minor in range(IMAGE_GLIBC, 4, -1)]
    platforms += [f"manylinux{year}_{machine}" for year in (2014, 2010, 1)]
    indexes = [settings.get("PIP_INDEX_URL", DEFAULT_INDEX), *settings.get("PIP_EXTRA_INDEX_URL", "").split()]
    finder = unearth.PackageFinder(
        index_urls=indexes,
        find_links=[each for each in settings.get("PIP_FIND_LINKS", "").split() if "://" in each],
        trusted_hosts=settings.get("PIP_TRUSTED_HOST", "").split(),
        target_python=unearth.TargetPython(IMAGE_PYTHON, platforms=platforms),
        ignore_compatibility=not knows_python,
    )
    logging.getLogger("unearth").setLevel(logging.ERROR)  # it warns of every index that lacks a package
    with finder.session, ThreadPoolExecutor(4) as pool:
        lacking = [
            name for name, found in zip(wanted, pool.map(finder.find_best_match, wanted), strict=True) if not found.best
        ]
    if lacking == wanted:  # an index that refuses this machine looks empty
        raise UserError(f"{indexes[0]} lists none of them")
    return lacking


def _to_install(cluster: Ec2) -> list[str]:
    if cluster.image_torch:  # its torch may be built for its own numpy, so whatever is new enough stays
        return [f"{name}>={bound}" for name, bound in _lower_bounds().items() if name not in FROM_THE_IMAGE]
    # A local label such as +cpu names this machine's build, which is not on PyPI.
    return [f"{name}=={metadata.version(name).partition('+')[0]}" for name in REQUIRED]


def expected_in_image() -> list[str]:
    # NGC's builds are numbered as pre-releases, such as 2.11.0a0.
    return [f"{name}>={bound}.dev0" for name, bound in _lower_bounds().items() if name in FROM_THE_IMAGE]


def _pip_settings(cluster: Ec2) -> dict[str, str]:
    return {name: value for name, value in cluster.env.items() if name.startswith("PIP_")}


def _lower_bounds() -> dict[str, str]:
    declared = (each.partition(";")[0].strip().partition(">=") for each in metadata.requires("fastimagenet") or ())
    return {name: bound for name, _, bound in declared if name in REQUIRED}
