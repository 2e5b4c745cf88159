"""The examples for Docker, Kubeflow and SkyPilot: checked with those projects' own tools, without a network."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import yaml
from network import private_network
from support import ROOT, assert_same_run, run

pytestmark = pytest.mark.slow
TOOLS = ROOT / ".venv-schemas/bin"
CHECKS = {
    # Kubeflow's models drop keys that they do not know, so the job has to come back whole.
    "kubeflow": """from kubeflow_trainer_api.models import TrainerV1alpha1TrainJob
assert TrainerV1alpha1TrainJob.from_dict(given).to_dict() == given""",
    "skypilot": """import jsonschema
from sky.utils import schemas
jsonschema.validate(given, schemas.get_task_schema())
jsonschema.validate(given["resources"], schemas.get_resources_schema())""",
}


def example(name):
    return (ROOT / f"launch/{name}.yaml").read_text()


@pytest.fixture
def tools(tmp_path):
    if not TOOLS.exists():
        pytest.skip("needs their tools: make .venv-schemas/.installed")
    with private_network(tmp_path):
        yield lambda name, *words, text: run(TOOLS / name, *words, input=text, env={"HOME": str(tmp_path)})


@pytest.mark.parametrize(
    ("name", "key"), [("kubeflow", "mountPath"), ("kubeflow", "numNodes"), ("skypilot", "disk_size")]
)
def test_a_job_fits_its_schema_and_a_misspelt_one_does_not(tools, name, key):
    program = f"import json, sys\ngiven = json.load(sys.stdin)\n{CHECKS[name]}"
    job = json.dumps(yaml.safe_load(example(name)))
    tools("python", "-c", program, text=job).ok()
    assert tools("python", "-c", program, text=job.replace(key, f"{key}s")).code


def test_the_dockerfile_passes_hadolint_and_copies_what_a_wheel_needs(tools):
    text = (ROOT / "launch/Dockerfile").read_text()
    assert tools("hadolint", "-", text=text)[:2] == (0, "")
    assert tools("hadolint", "-", text=text.replace("WORKDIR", "WORKDIRS")).code
    copied = [word for line in text.splitlines() if line.startswith("COPY") for word in line.split()[1:-1]]
    assert copied and all((ROOT / each).exists() for each in copied)


@pytest.mark.parametrize("name", CHECKS)
def test_its_torchrun_line_trains_on_two_nodes(store, long_recipe, unbroken, tmp_path, name):
    """With the variables that the platform documents, and with CPU processes for GPUs."""
    job, own = (
        yaml.safe_load(example(name)),
        f"train {store} --schedule={long_recipe} --out={tmp_path}/run --device=cpu",
    )
    line = job["run"] if name == "skypilot" else " ".join(job["spec"]["trainer"]["command"])
    line = line.replace("~/fastimagenet-env/bin/", "").partition("train ")[0] + own
    common = os.environ | {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
    if name == "skypilot":
        common |= {
            "SKYPILOT_NUM_NODES": "2",
            "SKYPILOT_NUM_GPUS_PER_NODE": "1",
            "SKYPILOT_NODE_IPS": "127.0.0.1\n127.0.0.2",
        }
    else:
        common |= {
            "PET_NNODES": "2",
            "PET_NPROC_PER_NODE": "1",
            "PET_MASTER_ADDR": "127.0.0.1",
            "PET_MASTER_PORT": "29500",
        }
    rank = "SKYPILOT_NODE_RANK" if name == "skypilot" else "PET_NODE_RANK"
    with private_network(tmp_path):
        nodes = [subprocess.Popen(["bash", "-c", line], env=common | {rank: each}) for each in "01"]
        assert [node.wait(200) for node in nodes] == [0, 0]
    assert_same_run(tmp_path / "run", unbroken)
