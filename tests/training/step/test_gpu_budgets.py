"""The product's CUDA code on the null GPU: what it launches, waits for and copies, and how it fails.

All of it runs as a rank whose device is not 0. Starting torch takes seconds, so a test judges many counts at once.
"""

import json
import shutil
import sys
import zlib

import null_gpu
import numpy as np
import pytest
from null_gpu_runs import STEPS
from support import FASTIMAGENET, run
from tagged import pack_tagged

from benchmarks.harness import COPY_LIMIT
from benchmarks.host_work import STANDARD_RECIPES
from fastimagenet.data.store.format import INDEX_RECORD
from fastimagenet.recipe import builtin_recipes, load_recipe

pytestmark = pytest.mark.skipif(bool(null_gpu.unavailable()), reason=str(null_gpu.unavailable()))

LAUNCHES_A_STEP, RANDAUGMENT_LAUNCHES = 30, 60
STANDARD_LAUNCHES = 40
# The other recipes have 900.
PLAIN_LAUNCHES = {"fine-tune": 1000, "swin-t": 1700, "swin-t, unaugmented": 1700}
PLAIN_LAUNCHES |= dict.fromkeys(("fast-resnet50", "faster-resnet50", "fused", "folded"), 1500)


def counted(*words, **options):
    environment = null_gpu.environment(gpus=8, local_rank=1, **options)
    return run(sys.executable, "-m", "null_gpu_runs", *words, env=environment).json()


def assert_within(counts, what, launches, waits=0, pageable_copies=0):
    budget = {"launches": launches, "waits": waits, "pageable_copies": pageable_copies, "wrong_device": 0}
    assert counts["launches"], what
    assert {key: counts[key] for key in budget if counts[key] > budget[key]} == {}, (what, counts["by_name"])


def places_of(nodes, name):
    return [place for place, (each, _, _) in enumerate(nodes) if each.startswith(name)]


@pytest.mark.lengthy
def test_steps_keep_their_budgets():
    found = counted("steps", copy_limit=COPY_LIMIT)
    recipes = found["recipes"]
    assert set(recipes) >= set(builtin_recipes())
    for name, paths in recipes.items():
        assert_within(paths["plain"], name, PLAIN_LAUNCHES.get(name, 900), waits=8)  # DDP times its first steps
        assert paths["captured"]["graph_launches"] == STEPS
        most = STANDARD_LAUNCHES if name in (*STANDARD_RECIPES, "swin-t") else LAUNCHES_A_STEP
        assert_within(paths["captured"], name, STEPS * most)
    fused = recipes["fused"]["nodes"]  # Triton has compiled these for an H100
    assert (len(places_of(fused, "_normalise")), places_of(fused, "batch_norm")) == (53, [])
    assert [recipes[name]["captured"]["launches"] for name in ("fused", "folded")] == [11 * STEPS] * 2
    assert places_of(recipes["folded"]["nodes"], "_product")
    assert places_of(recipes["fast-resnet50"]["nodes"], "batch_norm")
    unaugmented = recipes["swin-t, unaugmented"]["captured"]["launches"]
    assert_within(recipes["swin-t"]["captured"], "RandAugment", unaugmented + STEPS * RANDAUGMENT_LAUNCHES)

    for name, paths in found["variants"].items():
        passes = 3 if name == "ranks=3" else 1
        assert_within(paths["plain"], name, 350)
        assert_within(paths["captured"], name, STEPS * passes * LAUNCHES_A_STEP)
        assert paths["captured"]["graph_launches"] == STEPS * passes

    for name, launches in (("resident", 3), ("device", 4)):
        assert_within(found["loaders"][name], name, STEPS * launches)
        assert found["loaders"][name]["by_name"]["resize_kernel"] == STEPS

    one_size, twelve_sizes = found["pool_bytes"]
    assert 0 < twelve_sizes <= 1.1 * one_size

    # Most of the gradient leaves in half precision, on NCCL's stream, while the backward pass still has work to do.
    nodes, half = found["among_eight"]["nodes"], {"fp16": "float16", "bf16": "bfloat16"}
    last_backward = places_of(nodes, "cudnnConvolutionBackward")[-1]
    early = [nodes[place] for place in places_of(nodes, "ncclAllReduce") if place < last_backward]
    assert {detail.split()[0] for _, _, detail in early} == {half[load_recipe("fast-resnet50").precision]}
    assert sum(int(detail.split()[1]) for _, _, detail in early) > 0.8 * 25_557_032
    assert nodes[last_backward][1] not in {stream for _, stream, _ in early}
    assert_within(found["among_eight"]["captured"], "among eight", STEPS * LAUNCHES_A_STEP)
    alone = recipes["fast-resnet50"]["nodes"]
    assert 0 < len(places_of(nodes, "cublas")) < len(places_of(alone, "cublas")) / 4  # its share of Muon


@pytest.mark.lengthy
def test_a_multi_label_run_waits_for_no_batch(recipe, tmp_path):
    store = pack_tagged(tmp_path, encoding="raw").root
    found = counted("multi_label_run", store, recipe, tmp_path)
    assert (found["all"]["captures"], found["all"]["wrong_device"]) == (3, 0)
    for epoch in found["_train"]:
        assert epoch["graph_launches"] in (13, 25)
        assert_within(epoch, "an epoch", epoch["graph_launches"] * LAUNCHES_A_STEP, waits=5, pageable_copies=3)
    # All its waits are in the ranks' exchange at the end. One for each batch would be four more.
    assert_within(found["_validate"][1], "a validation of 4 batches", 220, waits=10, pageable_copies=8)


@pytest.mark.lengthy
def test_whole_runs_keep_their_budgets(store, recipe, tmp_path):
    found = counted("whole_runs", store, recipe, tmp_path)
    assert [name for name, each in found.items() if each["all"]["wrong_device"]] == []

    forced, resumed = found["forced"], found["resumed"]
    assert (forced["all"]["captures"], resumed["all"]["captures"]) == (3, 1)  # once for each shape that is to come
    for epoch in (*forced["_train"], *resumed["_train"]):  # the first of a phase is like any other
        assert (epoch["graph_launches"] in (13, 25), epoch["captures"]) == (True, 0)
        # Logging waits and copies at the epoch's end.
        assert_within(epoch, "an epoch", epoch["graph_launches"] * LAUNCHES_A_STEP, waits=5, pageable_copies=3)
    # cuDNN waits while it times its kernels for a new shape. The second validation brings none.
    assert_within(forced["_validate"][1], "a validation of 4 batches", 200, waits=2, pageable_copies=2)
    for save in forced["_save"]:
        assert_within(save, "a checkpoint", 30, waits=1)  # the wait is the writer's thread's
    assert "Resuming at epoch 3" in resumed["err"]
    assert_within(resumed["load_state"][0], "a resume of 43 tensors", 60, waits=43, pageable_copies=43)

    # The null GPU's graphs compute nothing, which is as wrong as a fast path can be.
    for name in ("default", "forced, untrusted"):
        assert "the captured step disagreed with the plain step" in found[name]["err"]
    assert "makes the host wait for the GPU" in found["reading"]["err"]
    for name in ("default", "forced, untrusted", "reading"):
        assert not any(epoch["graph_launches"] for epoch in found[name]["_train"])

    plain, captured = (json.loads(found[f"doctor {flag}"]["out"]) for flag in ("--no-cuda-graphs", "--cuda-graphs"))
    assert (plain["shapes"][0]["captured"], captured["shapes"][0]["captured"]) == (False, True)
    assert plain["shapes"][0]["host"] > 0  # the verdict that follows from it goes by the clock


@pytest.mark.lengthy
def test_a_run_that_ends_early_leaves_no_graph_for_nccl_to_wait_for(store, recipe, tmp_path):
    errors = ["StoppedError", "DivergedError", "KeyboardInterrupt"]
    assert counted("endings", store, recipe, tmp_path) == {"errors": errors, "captured": [True] * 3}


@pytest.mark.lengthy
def test_folding_saves_a_quarter_of_the_bytes_and_a_fifth_of_the_activations(tmp_path):
    words = ("-m", "benchmarks.traffic", "--sizes=224", f"--json={tmp_path / 'counts.json'}")
    printed = run(sys.executable, *words, env=null_gpu.environment(copy_limit=COPY_LIMIT)).ok().out
    assert ("A count for a step" in printed, printed.count("not measured")) == (True, 6)
    rows = {(each["recipe"], each["path"]): each for each in json.loads((tmp_path / "counts.json").read_text())}
    for recipe in ("dawn-1-machine", "fast-resnet50"):
        fused, folded = rows[recipe, "fused"], rows[recipe, "folded"]
        assert (folded["bytes"] / fused["bytes"] < 0.75, folded["kept_bytes"] / fused["kept_bytes"] < 0.8) == (
            True,
            True,
        )
    # ResNet-50's convolutions give 11,113,984 values for an image of 224 pixels, and make 4.087e9 multiplications.
    by_name = {each["name"]: each for each in rows["dawn-1-machine", "fused"]["kernels"]}
    assert by_name["_sum_moments"]["bytes"] == pytest.approx(256 * 2 * 11_113_984, rel=0.01)
    assert by_name["convolution"]["operations"] == pytest.approx(256 * 2 * 4.087e9, rel=0.001)


@pytest.mark.lengthy
def test_auto_holds_each_phase_in_what_the_network_leaves(stores, recipe, tmp_path):
    data, size_bytes = shutil.copytree(stores["blocks"], tmp_path / "data"), 100 * 256 * 256 * 44
    manifest = json.loads((data / "store.json").read_text())
    del manifest["checksum"]
    image = bytes(size_bytes // 100)
    for size in ("16", "32"):  # 288 MB each: the one image of 2,048 x 2,048 pixels, 100 times
        index = np.array([(0, len(image), 2048, 2048, zlib.crc32(image))] * 100, INDEX_RECORD)
        index.tofile(data / f"train/{size}.index")
        (data / f"train/{size}.data").write_bytes(image)
        manifest["splits"]["train"]["columns"][size] |= {
            "data_bytes": len(image),
            "index_crc": zlib.crc32(index),
        }
    (data / "store.json").write_text(json.dumps(manifest))
    found = counted("held_by_phase", data, recipe, tmp_path, memory=1 << 30, copy_limit=COPY_LIMIT)
    sizes_held = {
        name: [round((each["free"][-1] - free) / size_bytes) for free in each["free"]] for name, each in found.items()
    }
    assert {name: (each["paths"], sizes_held[name]) for name, each in found.items()} == {
        "unproven": (["cpu", "cpu", "cpu"], [0, 0, 0]),
        "light": (["resident", "resident", "cpu"], [2, 1, 0]),
        "heavy": (["resident", "resident", "cpu"], [1, 1, 0]),
        "huge": (["device", "device", "cpu"], [0, 0, 0]),
    }
    assert "The CPU makes all the pixels, because the GPU's crops of train/16 differ" in found["unproven"]["err"]
    assert [name for name, each in found.items() if "no longer fits" in each["err"]] == []


@pytest.fixture
def train(store, recipe, tmp_path):
    short = ("--set=size=16", "--set=batch=100", "--set=ranks=1", "--set=epochs=1")
    return (store, "--schedule", recipe, "--out", tmp_path / "run", *short)


@pytest.mark.parametrize(
    ("start", "habit", "cause"),
    [
        ("train", "spoil", "illegal memory access"),
        pytest.param("launch one-machine --max-restarts=0", "synchronize", "captur", marks=pytest.mark.slow),
    ],
)
@pytest.mark.lengthy
def test_a_spoilt_context_leads_to_a_restart_on_the_plain_path(train, tmp_path, start, habit, cause):
    environment = null_gpu.environment(small_values=True) | {"HABIT": habit}
    said = run(*FASTIMAGENET, *start.split(), *train, "--set=arch=tiny:habitual", env=environment).ok().err
    assert said.count("The fast path failed") == 1
    (start,) = json.loads((tmp_path / "run/run.json").read_text())["starts"]
    assert (start["step"]["captured"], cause in start["step"]["notes"][0]) == (False, True)
    assert (tmp_path / "run/model.safetensors").exists()


@pytest.mark.slow
def test_nccls_own_account_of_a_failed_start_is_shown_and_nothing_restarts(train):
    outcome = run(
        *FASTIMAGENET, "launch", "one-machine", *train, env=null_gpu.environment(nccl_error=True, small_values=True)
    )
    outcome.refused("Last error: Error while creating shared memory segment /dev/shm/", "--shm-size")
    assert "Restarting" not in outcome.err
    assert "another machine" not in outcome.err


WITHOUT_STAGING = """
import sys
from fastimagenet.cli.app import main
from fastimagenet.runs import locate
locate.local_store = lambda *_: sys.exit("Staging began.")
for start in (["train"], ["launch", "one-machine"]):
    try:
        main([*start, *sys.argv[1:]])
    except SystemExit as stop:
        print(stop.code)
"""


@pytest.mark.lengthy
def test_a_v100_is_told_which_build_and_driver_to_use_before_any_staging(train):
    outcome = run(sys.executable, "-c", WITHOUT_STAGING, *train, env=null_gpu.environment(capability=(7, 0)))
    assert outcome.out.split() == ["1", "1"]
    for phrase in ("Error: torch has no kernels", "compute capability 7.0", "cu126", "driver from 525 to 580"):
        assert outcome.err.count(phrase) == 2, outcome.err
