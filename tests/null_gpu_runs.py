"""The product on the null GPU, for test_gpu_budgets.py to judge. Each group prints what it counted as JSON."""

import contextlib
import functools
import gc
import io
import json
import os
import signal
import sys
import tempfile
import time
import traceback
from pathlib import Path

import null_gpu
import torch

from benchmarks.harness import join_alone
from benchmarks.host_work import STANDARD_RECIPES, FedStep, drawn_store, loader_alone, write_imagenet_in_blocks
from fastimagenet import Callback, DivergedError, UserError, train
from fastimagenet.cli.app import main
from fastimagenet.distributed.world import join_world
from fastimagenet.recipe import builtin_recipes, load_recipe
from fastimagenet.training.step.paths import PassKind, StepPath
from fastimagenet.training.step.step import Step
from fastimagenet.training.trainer import Trainer

STEPS = 4
TINY = ("arch=tiny:resnet", "ranks=1", "ema=0.9", "clip_grad=1")


def steady(recipe, world, data, loader="cpu", kernels="torch"):
    """The counts of one plain step and of `STEPS` captured ones, and the nodes of the step's last graph."""
    fed, found = FedStep(recipe, world, data, loader), {}
    fed.take_steps(11 if recipe.arch == "tiny:resnet" else 2)  # DDP times its first ten steps, with waits
    found["plain"] = vars(fed.take_steps(1)[0])
    fed.step.use(StepPath(kernels))
    fed.capture()
    fed.take_steps(1)
    found["captured"] = vars(fed.take_steps(STEPS)[0])
    found["nodes"] = [
        node._replace(detail=node.detail * node.name.startswith("nccl")) for node in null_gpu.last_graph()
    ]
    fed.close()
    return found


def alone(name):
    """A built-in recipe for one rank. A standard one gets a shallow network, since any graph is one launch."""
    recipe = load_recipe(name, ["ranks=1", "pretrained=false"])
    if name not in STANDARD_RECIPES:
        return recipe
    if recipe.arch == "resnet50":
        return recipe.replace(arch="tiny:resnet", arch_options={})
    shallow = {"timm:resnet50": {"layers": [1] * 4}, "timm:convnext_tiny": {"depths": [1] * 4}}
    return recipe.replace(arch_options=recipe.arch_options | shallow.get(recipe.arch, {"depth": 2}))


def recipes():
    join_alone()
    with drawn_store() as data, join_world("cuda") as world:
        found = {name: steady(alone(name), world, data) for name in builtin_recipes()}
        for kernels in ("fused", "folded"):
            found[kernels] = steady(load_recipe("fast-resnet50", ["ranks=1"]), world, data, kernels=kernels)
        return found | {
            "swin-t, unaugmented": steady(load_recipe("swin-t", ["ranks=1", 'auto_augment=""']), world, data)
        }


def variants():
    join_alone()
    keys = [
        f"optimizer={name} precision={precision}"
        for name in ("sgd", "adamw", "lars", "muon")
        for precision in ("fp16", "bf16", "fp32")
    ]
    keys += ["max_momentum=0.95", "optimizer=adamw max_momentum=0.95", "loss=bce", "mixup=1", "cutmix=1", "ranks=3"]
    keys += ["freeze=[0,1] layer_decay=0.5 head_lr_factor=2 precision=fp16"]
    keys += ["optimizer=lamb precision=fp16", "optimizer=schedule-free-adamw ema=0 precision=bf16"]
    keys += ["sync_bn=true precision=fp16", "grad_checkpointing=true"]
    with drawn_store() as data, join_world("cuda") as world:
        found = {each: steady(load_recipe("demo", [*TINY, *each.split()]), world, data) for each in keys}
        for loader in ("cpu", "device", "resident"):
            found[loader] = steady(load_recipe("demo", TINY), world, data, loader)
        step, allocated = FedStep(load_recipe("fast-resnet50", ["ranks=1"]), world, data).step, []
        for sizes in ([176], range(88, 177, 8)):
            step.use(StepPath(captured=[PassKind(256, size, True) for size in sizes]))
            pools = [each for each in torch.cuda.memory_snapshot() if each["segment_pool_id"] != (0, 0)]
            allocated.append(sum(each["total_size"] for each in pools))
        step.use(StepPath())
    return {"variants": found, "pool_bytes": allocated}


def among_eight():
    join_alone()
    os.environ.update(RANK="1", WORLD_SIZE="8", LOCAL_WORLD_SIZE="8")
    null_gpu.imagine_peers()
    with drawn_store() as data, join_world("cuda") as world:
        return steady(load_recipe("fast-resnet50"), world, data)


def counted_commands(store, recipe):
    """A function that runs a command, and gives its output, its counts, and those of the parts of its loop."""
    parts = {}

    def count_each_call(owner, name):
        method = getattr(owner, name)

        @functools.wraps(method)
        def counted(self, *arguments):
            if owner is Trainer:  # or the last checkpoint's thread would add its wait, in some runs
                self.checkpointer.wait()
            with null_gpu.counting() as counts:
                method(self, *arguments)
            parts.setdefault(name, []).append(vars(counts))

        setattr(owner, name, counted)

    for owner, name in ((Trainer, "_train"), (Trainer, "_validate"), (Trainer, "_save"), (Step, "load_state")):
        count_each_call(owner, name)

    def command(*words):
        parts.clear()
        join_alone()
        out, err = io.StringIO(), io.StringIO()
        with contextlib.redirect_stdout(out), contextlib.redirect_stderr(err), null_gpu.counting() as counts:
            try:
                with null_gpu.small_values():
                    main([*words, store, "--schedule", recipe, "--set=ranks=1", "--set=precision=fp16"])
            except SystemExit as stop:
                assert not stop.code, err.getvalue()
        return {"out": out.getvalue(), "err": err.getvalue(), "all": vars(counts), **parts}

    return command


def multi_label_run(store, recipe, folder):
    null_gpu.trust_fast_paths()
    null_gpu.trust_the_loader()
    keys = ("mixup=1", "cutmix=1", "label_smoothing=0.1", "class_weights=balanced")
    words = ("train", "--cuda-graphs", f"--out={folder}/run", *(f"--set={each}" for each in keys))
    return counted_commands(store, recipe)(*words)


def whole_runs(store, recipe, folder):
    command = counted_commands(store, recipe)
    short = ("--set=size=16", "--set=batch=50", "--set=epochs=1")
    found = {"default": command("train", f"--out={folder}/default", *short)}
    found["forced, untrusted"] = command("train", "--cuda-graphs", f"--out={folder}/untrusted", *short)
    null_gpu.trust_fast_paths()
    run = Path(folder) / "run"
    found["forced"] = command("train", "--cuda-graphs", f"--out={run}")
    (run / "model.safetensors").unlink()
    max(run.glob("checkpoints/*")).unlink()
    found["resumed"] = command("train", "--cuda-graphs", f"--out={run}")
    os.environ["HABIT"] = "read"
    found["reading"] = command("train", f"--out={folder}/reading", "--set=arch=tiny:habitual", *short)
    for flag in ("--cuda-graphs", "--no-cuda-graphs"):
        found[f"doctor {flag}"] = command("doctor", "--json", "--seconds=0.3", flag, *short)
    return found


class Ending(Callback):
    def __init__(self, error):
        self.error = error

    def on_step(self, run):
        if self.error:
            raise self.error
        os.kill(os.getpid(), signal.SIGTERM)


def endings(store, recipe, folder):
    """Runs that end early within a group of the caller's, which then shuts NCCL down while it holds their errors."""
    null_gpu.trust_fast_paths()
    join_alone()
    torch.distributed.init_process_group("nccl", device_id=torch.device("cuda", 1))
    errors, keys = [], ["ranks=1", "batch=50", "size=16"]
    for number, error in enumerate((None, DivergedError("diverged"), KeyboardInterrupt())):
        try:
            with null_gpu.small_values(), contextlib.redirect_stdout(sys.stderr):
                train(store, recipe, f"{folder}/{number}", overrides=keys, callbacks=[Ending(error)])
        except (UserError, KeyboardInterrupt) as raised:
            errors.append(raised)
    torch.distributed.destroy_process_group()
    starts = (json.loads(path.read_text())["starts"] for path in Path(folder).glob("*/run.json"))
    return {"errors": [type(each).__name__ for each in errors], "captured": [s["step"]["captured"] for (s,) in starts]}


def loaders():
    torch.cuda.set_device(1)
    with tempfile.TemporaryDirectory() as scratch:
        data = write_imagenet_in_blocks(Path(scratch), 1024)
        return {name: vars(loader_alone(data, name, STEPS)[0]) for name in ("resident", "device")}


class WatchMemory(Callback):
    def __init__(self):
        self.free = []

    def on_epoch_start(self, run):
        time.sleep(0.1)
        while any(frame.f_code.co_name == "_hold" for frame, _ in every_threads_frames()):
            time.sleep(0.05)
        self.free.append(torch.cuda.mem_get_info()[0] + torch.cuda.memory_reserved() - torch.cuda.memory_allocated())


def every_threads_frames():
    return (each for top in sys._current_frames().values() for each in traceback.walk_stack(top))


def held_by_phase(store, recipe, folder):
    """For a light network and a hungry one: the paths that auto took, and the GPU's unused bytes before each epoch."""
    keys = ["ranks=1", "batch=10", "epochs=1", "size=16", "arch=tiny:resnet", "phase.1.source=16", "phase.2.source=32"]

    def run(name, appetite=0):
        def objective(network, batch):
            activations = torch.empty(appetite, dtype=torch.uint8, device=batch.images.device)
            loss = torch.nn.functional.cross_entropy(network(batch.images).float(), batch.labels)
            loss.register_hook(lambda _, kept=activations: None)  # they last until the backward pass is over
            return loss

        torch._C._cuda_clearCublasWorkspaces()  # of the run before
        join_alone()
        watch, out, err = WatchMemory(), Path(folder) / name, io.StringIO()
        with null_gpu.small_values(), contextlib.redirect_stderr(err):
            train(store, recipe, out, overrides=keys, objective=objective, callbacks=[watch], cuda_graphs=False)
        (start,) = json.loads((out / "run.json").read_text())["starts"]
        gc.collect()
        return {"paths": [each["train"] for each in start["loaders"]], "free": watch.free, "err": err.getvalue()}

    with contextlib.redirect_stdout(sys.stderr):
        found = {"unproven": run("unproven")}
        null_gpu.trust_the_loader()
        return found | {
            name: run(name, megabytes << 20) for name, megabytes in (("light", 0), ("heavy", 500), ("huge", 800))
        }


def steps():
    null_gpu.trust_the_loader()
    return {"loaders": loaders(), "recipes": recipes(), **variants(), "among_eight": among_eight()}


if __name__ == "__main__":
    groups = {each.__name__: each for each in (steps, multi_label_run, whole_runs, endings, held_by_phase)}
    print(json.dumps(groups[sys.argv[1]](*sys.argv[2:])))
