"""The 2018 command line, against the runs, schedules and formulas that were published with it."""

import base64
import csv
import os
import pickle
import shlex
import shutil
import sys
import time
from argparse import Namespace

import filelock
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from ranks import on_ranks
from safetensors.torch import load_file
from support import assert_same_run, files_of, rows_of, run, wait_until

from fastimagenet.data.store.reader import Store
from fastimagenet.legacy.packing import QUEUE_NAME, place_of_copy
from fastimagenet.legacy.parser import parse
from fastimagenet.legacy.translate import translate
from fastimagenet.recipe import RecipeError, builtin_recipes, load_recipe, parse_recipe, plan_epochs

LOGGED = "--fp16 --init-bn0 --lr-sched 0.14,0.47,0.78,0.95 --resize-sched 0.4,0.92 "
# Each phase is: epochs, size, batch, first rate, last rate.
LOGGED_RUNS = {
    "dawn-2018-35-epochs": (
        "--epochs 35 --lr 1.0 --batch-sched 512,192,128 --lr-linear-scale --no-bn-wd --val-ar --loss-scale 1024",
        "5 128 512 1 1.92593, 9 128 512 1 1, 2 224 192 .375 .375, 11 224 192 .0375 .0375, 5 224 192 .00375 .00375, "
        "1 288 128 .0025 .0025, 2 288 128 .00025 .00025",
    ),
    "dawn-2018-45-epochs": (
        "--epochs 45 --lr 0.4 --batch-size 192 --loss-scale 512",
        "6 128 192 .4 .75294, 12 128 192 .4 .4, 3 224 192 .4 .4, 14 224 192 .04 .04, 6 224 192 .004 .004, "
        "2 288 128 .004 .004, 2 288 128 .0004 .0004",
    ),
}
SMALL = {"sz": 128, "trndir": "-sz/160"}
MIDDLE = {"sz": 224, "trndir": "-sz/352", "min_scale": 0.087}
LARGE = {"sz": 288, "bs": 128, "min_scale": 0.5, "rect_val": True}
# The figures of cybertronai/imagenet18's launcher, by machines; for 8, those of the run's log.
PUBLISHED = {
    1: [
        *({"ep": 0, "bs": 512, **SMALL}, {"ep": (0, 5), "lr": (1.0, 2.0)}, {"ep": 5, "lr": 1.0}),
        *({"ep": 14, "sz": 224, "bs": 224, "lr": 224 / 512}, {"ep": 16, "lr": 0.1 * 224 / 512}),
        *({"ep": 27, "lr": 0.01 * 224 / 512}, {"ep": 32, "lr": 0.01 / 4, **LARGE}, {"ep": (33, 35), "lr": 0.001 / 4}),
    ],
    4: [
        *({"ep": 0, "bs": 256, **SMALL}, {"ep": (0, 6), "lr": (2.0, 4.0)}),
        *({"ep": 6, "sz": 128, "bs": 512, "keep_dl": True}, {"ep": 6, "lr": 4.0}, {"ep": (11, 13), "lr": (4.0, 2.0)}),
        *({"ep": 13, "bs": 224, **MIDDLE}, {"ep": 13, "lr": 1.75}, {"ep": (16, 23), "lr": (1.75, 0.2 * 0.875)}),
        *({"ep": (23, 28), "lr": (0.2 * 0.875, 0.02 * 0.875)}, {"ep": 28, **LARGE}),
        {"ep": (28, 30), "lr": (0.01, 0.001)},
    ],
    8: [
        *({"ep": 0, "bs": 128, **SMALL}, {"ep": (0, 6), "lr": (1.92, 3.84)}),
        *({"ep": 6, "bs": 256, "keep_dl": True, "lr": 3.84}, {"ep": (11, 14), "lr": (3.84, 1.92)}),
        *({"ep": 14, "bs": 128, "lr": 1.92, **MIDDLE}, {"ep": 17, "bs": 224, "keep_dl": True}),
        *({"ep": (17, 23), "lr": (1.92, 0.192 * 1.75)}, {"ep": (23, 29), "lr": (0.192 * 1.75, 0.0192 * 1.75)}),
        *({"ep": 29, **LARGE}, {"ep": (29, 37), "lr": (0.0192, 0.00192)}),
    ],
    16: [
        *({"ep": 0, "bs": 64, **SMALL}, {"ep": (0, 6), "lr": (1.88, 3.76)}, {"ep": 6, "bs": 128, "keep_dl": True}),
        *({"ep": 6, "lr": 3.76}, {"ep": 16, "sz": 224, "bs": 64}, {"ep": 16, "lr": 1.88}),
        *({"ep": 19, "bs": 192, "keep_dl": True}, {"ep": 19, "lr": 3.76 * 0.15}, {"ep": 31, "lr": 3.76 * 0.015}),
        *({"ep": 37, **LARGE}, {"ep": 37, "lr": 0.0376}, {"ep": (38, 50), "lr": 0.00376}),
    ],
}
START = "{'ep':0,'sz':16,'bs':8,'trndir':'-sz/32'}"
TINY_PHASES = f"[{START}, {{'ep':(0,2),'lr':(0.05,0.2)}}, {{'ep':1,'sz':24,'bs':4,'rect_val':True}}]"
TINY = ["--arch", "tiny:resnet", "--device", "cpu", "-j1", "--phases", TINY_PHASES]


@pytest.fixture
def printed(cli):
    return lambda *words: parse_recipe(cli("legacy", "--print-schedule", *words).ok().out)


@pytest.fixture
def data(shapes, tmp_path):
    """An unpacked folder, laid out as in 2018."""
    shutil.copytree(shapes / "train", tmp_path / "imagenet/train")
    shutil.copytree(shapes / "val", tmp_path / "imagenet/validation")
    return tmp_path / "imagenet"


@pytest.mark.parametrize("name", LOGGED_RUNS)
def test_the_logged_runs_give_their_tabled_phases_and_are_built_in(printed, name):
    flags, table = LOGGED_RUNS[name]
    recipe = printed(*(LOGGED + flags).split())
    assert [(each.epochs, each.size, each.batch, *each.lr) for each in recipe.phases] == [
        pytest.approx([float(word) for word in row.split()], rel=1e-5) for row in table.split(",")
    ]
    for phase in recipe.phases:
        expected = {128: (160, 0.08, False), 224: ("full", 0.08, False), 288: ("full", 0.5, "--val-ar" in flags)}
        assert (phase.source, phase.min_scale, phase.rect_val) == expected[phase.size]
    assert recipe == load_recipe(name)
    header = builtin_recipes()[name].read_text().replace("\\\n#", "")
    assert printed(*header.partition("fastimagenet legacy")[2].splitlines()[0].split()) == recipe


@pytest.mark.parametrize("machines", PUBLISHED)
def test_the_published_phases_give_the_built_in_recipes(printed, machines):
    launcher = f"NCCL_DEBUG=VERSION python -m torch.distributed.launch --nproc_per_node=8 --nnodes={machines}"
    script = "training/train_imagenet_nv.py ~/data/imagenet --fp16 --logdir /x --distributed --init-bn0 --no-bn-wd"
    recipe = printed(*launcher.split(), *script.split(), "--phases", PUBLISHED[machines])
    assert recipe == load_recipe(f"dawn-{machines}-machine{'s' * (machines > 1)}")


def test_phases_give_the_rates_of_their_log(printed, shared):
    plan = plan_epochs(printed("--world-size", 64, "--phases", PUBLISHED[8]), 1_281_167)
    with (shared / "results/imagenet18-8-machines-lr.tsv").open() as file:
        logged = [(float(row["lr_first"]), float(row["lr_last"])) for row in csv.DictReader(file, delimiter="\t")]
    assert [(each.rate(0), each.rate(each.steps - 1)) for each in plan[:36]] == [pytest.approx(x) for x in logged]


def fractions(count):
    return st.lists(st.integers(0, 100).map(lambda n: n / 100), min_size=count, max_size=count).map(sorted)


def listed(numbers):
    return ",".join(map(str, numbers))


def flags_with(**given):
    return Namespace(**vars(parse([])) | given)


@given(
    st.integers(1, 30),
    st.floats(0.001, 5),
    fractions(4),
    fractions(2),
    st.lists(st.integers(1, 9), min_size=3, max_size=3),
    st.sampled_from([1, 8, 63, 64, 128]),
    st.booleans(),
    st.booleans(),
)
def test_flags_give_the_old_rate_at_every_step(epochs, lr, drops, resizes, batches, ranks, bn0, scaled):
    schedules = {"lr_sched": listed(drops), "resize_sched": listed(resizes), "batch_sched": listed(batches)}
    recipe, _ = translate(flags_with(epochs=epochs, lr=lr, init_bn0=bn0, lr_linear_scale=scaled, **schedules), ranks)
    plan, span = plan_epochs(recipe, 10 * ranks), epochs * drops[0] + 0.5
    assert len(plan) == epochs
    for epoch in plan:
        stage, passed = (sum(epoch.number >= int(epochs * f + 0.5) for f in marks) for marks in (resizes, drops))
        assert (epoch.phase.size, epoch.phase.batch) == ((128, 224, 288)[stage], batches[stage])
        for step in range(epoch.steps):
            progress = epoch.number + (step + 1) / epoch.steps
            if passed:
                rate = lr / 10 ** (passed - 1)
            elif bn0:
                rate = lr * (1 + progress / span) * (0.75 if ranks >= 64 else 1)
            else:
                rate = (lr - lr / span) * (progress + 1) / span
            assert epoch.rate(step) == pytest.approx(rate * (batches[stage] / batches[0] if scaled else 1), rel=1e-9)


@given(
    st.lists(st.tuples(st.integers(1, 4), st.floats(0, 4), st.floats(0, 4), st.booleans()), min_size=1, max_size=4),
    st.dictionaries(st.integers(1, 16), st.integers(1, 9), max_size=4),
)
def test_a_ramp_carries_on_across_changes_of_batch(ramps, batches):
    entries, ramp_of = [{"ep": 0, "sz": 64, "bs": 5, "trndir": "-sz/80", "min_scale": 0.3}], []
    for length, first, last, stepped in ramps:
        start = len(ramp_of)
        entries.append({"ep": (start, start + length), "lr": (first, last)} | ({"epoch_step": True} if stepped else {}))
        ramp_of += [(start, length, first, last, stepped)] * length
    entries += [{"ep": epoch, "bs": batch, "keep_dl": True} for epoch, batch in batches.items()]
    plan, batch = plan_epochs(translate(flags_with(phases=repr(entries)), 1)[0], 10), 5
    for epoch, (start, length, first, last, stepped) in zip(plan, ramp_of, strict=True):
        batch = batches.get(epoch.number, batch)
        assert (epoch.phase.batch, epoch.phase.size, epoch.phase.source, epoch.phase.min_scale) == (batch, 64, 80, 0.3)
        for step in range(epoch.steps):
            done = (epoch.number - start) * epoch.steps + (0 if stepped else step + 1)
            assert epoch.rate(step) == pytest.approx(first + done * (last - first) / (length * epoch.steps), abs=1e-11)


values = st.integers(-1, 40) | st.floats() | st.booleans() | st.text(max_size=3) | st.none()
keys = st.sampled_from(["ep", "lr", "sz", "bs", "trndir", "valdir", "keep_dl", "min_scale", 3])
odd_entries = st.dictionaries(keys, values | st.tuples(values, values)).map(lambda each: f"{TINY_PHASES[:-1]}, {each}]")


@given(odd_entries | st.text("[]{}(),:'-+*.019eplr \n\0\\"))
def test_any_phases_are_a_recipe_or_one_clear_error(text):
    try:
        assert translate(flags_with(phases=text), 8)[0].epochs >= 2
    except RecipeError as error:
        assert str(error).startswith("--phases")


def test_defaults_are_those_of_2018(printed):
    recipe = printed()
    assert (recipe.precision, recipe.init_bn0, recipe.no_bn_wd) == ("fp32", False, False)
    assert (recipe.arch, recipe.epochs, recipe.momentum, recipe.weight_decay) == ("resnet50", 45, 0.9, 1e-4)
    assert (printed("--fp16").loss_scale, printed("--fp16", "--phases", TINY_PHASES).loss_scale) == (1, 1024)
    assert {each.batch for each in printed("--batch-sched", 64).phases} == {64}


def test_whole_epochs_and_the_352_folder(printed):
    words = "--init-bn0 --lr 1 --lr-sched 5,21,35,43 --resize-sched 0,18,41 -b 256,192,64 --use-352-folder"
    plan = plan_epochs(printed(*words.split()), 1)
    assert [plan[n].rate(0) for n in (0, 5, 6, 21, 22, 43, 44)] == pytest.approx([1.2, 2.2, 1, 1, 0.1, 0.01, 0.001])
    read = [(each.batch, each.source, each.val_source) for each in (plan[n].phase for n in (17, 18, 41))]
    assert read == [(256, 160, 160), (192, 352, "full"), (64, "full", "full")]


def test_a_new_loader_resets_what_its_entry_leaves_out(printed):
    first = {"ep": 0, "sz": 16, "bs": 8, "trndir": "-sz/32/", "valdir": "", "min_scale": 0.5, "use_ar": True}
    phases = printed("--phases", [first, {"ep": (0, 2), "lr": 1}, {"ep": 1, "sz": 16, "bs": 8}]).phases
    read = [(each.source, each.val_source, each.min_scale, each.rect_val) for each in phases]
    assert read == [(32, "full", 0.5, True), ("full", "full", 0.08, False)]


def test_ranks(cli, printed, monkeypatch):
    assert printed().ranks == printed("--world-size", -1).ranks == 8
    assert "--world-size 1" in cli("legacy", "--print-schedule").err
    monkeypatch.setenv("WORLD_SIZE", "64")
    monkeypatch.setenv("RANK", "0")
    assert (printed().ranks, printed("--init-bn0", "--lr", 1).phases[0].lr[0]) == (64, 0.75)
    assert printed("--world-size", 128).ranks == 128
    assert "written for 128 GPUs" in cli("legacy", "--print-schedule", "--world-size", 128).err
    monkeypatch.setenv("RANK", "1")
    assert cli("legacy", "--print-schedule") == (0, "", "")


def test_argparse_habits(printed):
    plain = printed("--batch-size", 512, "--lr", 0.4, "--weight-decay", 0.001, "--arch", "shufflenet_v2_x0_5")
    habits = "train_imagenet_nv.py -b512 --learning-rate=0.4 --local-rank=0 DATA --weight 1e-3 -ashufflenet_v2_x0_5"
    assert printed(*habits.split()) == plain
    multi_line = "\n  " + TINY_PHASES.replace("}, ", "},  # a comment\n    ") + "\n"
    assert printed(f"--phases={multi_line}") == printed("--phases", TINY_PHASES)


@pytest.mark.parametrize(
    ("words", "phrase"),
    [
        *((flag, flag.split()[0]) for flag in ("--distributed", "--dist-url file:///x", "--dist-backend nccl")),
        *((flag, flag.split()[0]) for flag in ("--local_rank 0", "--log_all_workers", "--log_all_workers 0")),
        *((flag, flag.split()[0]) for flag in ("--skip-auto-shutdown", "--prof", "--loss-scale 512")),
        ("-b 32", "--batch-sched 32"),
        ("--val-ar --epochs 2", "does not reach"),
        (f"""--phases "[{START},{{'ep':(0,2),'lr':1}},{{'ep':2,'lr':2}}]" """, "entry 3 has no effect"),
        (f"""--phases "[{START},{{'ep':1,'lr':1}},{{'ep':(0,2),'lr':2}}]" """, "entry 2: its 'lr' has no effect"),
        (f"""--phases "[{START},{{'ep':(0,2),'lr':(1,2)}},{{'ep':(4,5),'lr':2}}]" """, "past epoch 2, to 3."),
    ],
)
def test_notes_stay_off_stdout(cli, words, phrase):
    outcome = cli("legacy", "--print-schedule", *shlex.split(words)).ok()
    assert phrase in outcome.err
    assert parse_recipe(outcome.out).ranks == 8


@pytest.mark.parametrize(
    ("text", "phrase"),
    [
        (f"[{START}, {{'ep':(0,5),'lr':(1,lr*2)}}]", "`lr*2`"),
        ("[{\u2018ep\u2019:0}]", "curly quotes"),
        ("[{'ep':0", "not a Python list"),
        ("{'ep':0}", "list of dictionaries"),
        (f"[{START}]", "no rate"),
        ("[{'ep':(0,2),'lr':1}]", "no images"),
        (f"[{START}, {{'ep':0,'lr':1}}]", "when the run ends"),
        (f"[{START}, {{'ep':0,'lr':(1,2)}}]", "entry 2: a ramp needs an end"),
        (f"[{START}, {{'ep':(2,2),'lr':1}}]", "holds no epoch"),
        (f"[{START}, {{'ep':(0,2),'lr':1,'sz':32}}]", "Add 'bs'"),
        (f"[{START}, {{'ep':(0,2),'lr':1}}, {{'ep':1,'bs':4}}]", "'keep_dl':True"),
        (f"[{START}, {START}, {{'ep':(0,2),'lr':1}}]", "two entries"),
        (f"[{START}, {{'ep':(0,2),'lr':(1,0)}}, {{'ep':(3,4),'lr':1}}]", "below 0"),
        ("[{'ep':0,'minscale':1}]", "Did you mean 'min_scale'"),
        ("[{'ep':0,'trndir':'-sz/../x'}]", "'-sz/160'"),
        ("[{'ep':(0,99999999999),'lr':1}]", "to 10000"),
        ("[{'ep':0,'lr':1e999}]", "cannot be inf"),
        pytest.param("[" + "{'ep':0}," * 501 + "]", "over 500", id="many"),
        pytest.param("[" + "0," * 20_000 + "]", "too long", id="long"),
        pytest.param("[" * 9000, "--phases", id="deep"),
        pytest.param("-" * 9000 + "1", "--phases", id="signs"),
        pytest.param("1+" * 9000 + "1 *", "--phases", id="sum"),
        pytest.param("[{'ep':0x" + "f" * 9000 + "}]", "so large", id="digits"),
    ],
)
def test_bad_phases(cli, text, phrase):
    cli("legacy", "--print-schedule", f"--phases={text}").refused(phrase)


def test_phases_are_never_run(cli, tmp_path):
    class Maker:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "made"),)

    cli("legacy", "--print-schedule", "--phases", base64.b64encode(pickle.dumps(Maker())).decode()).refused("pickle")
    cli("legacy", "--print-schedule", "--phases", f"[open('{tmp_path}/made', 'w')]").refused("never evaluated")
    assert not (tmp_path / "made").exists()


@pytest.mark.parametrize(
    ("words", "phrase"),
    [
        ("", "DATA is missing"),
        ("absent", "absent does not exist"),
        ("DATA --epocs 3", "Did you mean '--epochs'"),
        ("DATA --epochs many", "--epochs"),
        ("DATA --epochs 0", "from 1"),
        ("DATA --batch 3", "--batch-size, --batch-sched"),
        ("DATA -b 3 --batch-sched 4", "one of them"),
        ("DATA --batch-sched 512,192", "one for each size"),
        ("DATA --batch-sched 512, 192, 128", "without spaces"),
        ("DATA --lr nan", "--lr cannot"),
        ("DATA --lr-sched 0.5,0.4,0.7,0.9", "rising"),
        ("DATA --lr-sched 14,47,78,95", "up to --epochs"),
        ("DATA --resize-sched 0.4", "two rising"),
        ("DATA --momentum 2", "momentum"),
        ("DATA --world-size 0", "--world-size"),
        ("DATA \u2013fp16", "long dashes"),
        ("DATA --phases [{'ep':0}, {'ep':1}]", "double quotes"),
        ("DATA --phases [] --lr 1", "--lr would be lost"),
        ("DATA --short-epoch", "fewer epochs"),
        ("DATA --start-epoch 3", "--resume CHECKPOINT"),
        ("DATA --resume absent.pth.tar", "no such checkpoint"),
        ("DATA --resume old.pth.tar", "2018 checkpoint"),
        ("DATA -e", "--pretrained"),
        ("DATA --arch resnet5", "Did you mean"),
        ("DATA --dist-url file:///sync --world-size 2 --local_rank 1", "torchrun --nproc-per-node"),
        ("DATA/train", "--val-fraction"),
    ],
)
def test_bad_command_lines_are_refused_before_packing(cli, shapes, tmp_path, monkeypatch, words, phrase):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "DATA").symlink_to(shapes)
    (tmp_path / "old.pth.tar").touch()
    cli("legacy", "--packed", "packed", *words.split()).refused(phrase)
    assert sorted(os.listdir()) == ["DATA", "old.pth.tar"]


def test_help_and_printing_do_without_torch():
    for flag, phrase in (("--help", "Example: fastimagenet legacy"), ("--print-schedule", "[[phase]]")):
        outcome = run(sys.executable, "-X", "importtime", "-m", "fastimagenet", "legacy", flag).ok()
        assert phrase in outcome.out
        assert " torch." not in outcome.err and " numba" not in outcome.err


def test_alone_it_packs_trains_as_train_does_and_resumes(cli, data, tmp_path):
    before, first, packed = files_of(data), tmp_path / "first", tmp_path / "imagenet-packed"
    command = ["legacy", data, *TINY, "--world-size", 2]
    told = cli(*command, "--save-dir", first, "--dist-url", "file:///sync").ok().err
    assert f"into {packed}" in told and "separate copy" in told
    assert files_of(data) == before and Store(packed).sizes == [32, "full"]

    (tmp_path / "mine.toml").write_text(cli(*command, "--print-schedule").ok().out)
    cli("train", packed, "--schedule", tmp_path / "mine.toml", "--out", tmp_path / "plain", "--device", "cpu").ok()
    assert_same_run(first, tmp_path / "plain")

    earlier, newest = sorted(first.glob("checkpoints/*"))
    for _ in range(2):
        cli(*command, "--logdir", tmp_path / "branch", "--resume", earlier, "--start-epoch", 1).ok()
        assert_same_run(tmp_path / "branch", first)
    newest.unlink()
    (first / "model.safetensors").unlink()
    told = cli(*command, "--resume", first).ok().err
    assert "Resuming at epoch 1" in told and "Packing" not in told
    assert_same_run(first, tmp_path / "plain")
    cli(*command, "--save-dir", first, "--wd", 0).refused("weight_decay")

    score = f"{rows_of(first)[-1].top5:.3f}% top-5"
    assert score in cli("legacy", packed, *TINY, "-e", "--save-dir", first).ok().out
    wrapped = {f"module.1.{name}": each for name, each in load_file(first / "model.safetensors").items()}
    torch.save({"epoch": 2, "state_dict": wrapped}, old := tmp_path / "model_best.pth.tar")
    at_224 = cli("evaluate", packed, "--weights", first, "--arch", "tiny:resnet", "--size", 224, "--no-rect").ok().out
    assert cli("legacy", packed, *TINY, "-e", "--resume", old).ok().out == at_224
    # Evaluating packs only validation images, and training then adds its own to them.
    assert score in cli(*command, "-e", "--resume", first, "--packed", tmp_path / "other").ok().out
    assert list(Store(tmp_path / "other").manifest.splits) == ["val"]
    cli(*command, "--save-dir", tmp_path / "second", "--packed", tmp_path / "other").ok()
    assert_same_run(tmp_path / "second", first)

    next(data.glob("train/*/*")).unlink()
    cli(*command, "--save-dir", tmp_path / "third").refused(packed, "--packed")


def test_a_store_that_lacks_a_size_gets_the_prep_command(cli, data, tmp_path):
    cli("prep", "resize-imagenet", data, tmp_path / "store", "--sizes", 16).ok()
    cli("legacy", tmp_path / "store", *TINY, "--save-dir", tmp_path / "run").refused("--sizes 32,full")


def test_the_copy_of_read_only_data_goes_to_scratch_and_stays_there(data, tmp_path, monkeypatch):
    monkeypatch.setenv("FASTIMAGENET_SCRATCH", str(tmp_path / "scratch"))
    with monkeypatch.context() as read_only:
        read_only.setattr(os, "access", lambda path, _: path != tmp_path)  # modes do not bind root
        place = place_of_copy(str(data), {"val": [32]})
    assert place.is_relative_to(tmp_path / "scratch")
    assert place_of_copy(f"{data}/", {"val": [32]}) == tmp_path / "imagenet-packed"
    place.mkdir(parents=True)
    assert place_of_copy(str(data), {"val": [32]}) == place


@pytest.mark.slow
def test_under_torchrun_one_rank_packs(data, tmp_path):
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--rdzv-backend=c10d"]
    torchrun += ["--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1", "-m", "fastimagenet"]
    old = ["--distributed", "--dist-url", f"file://{tmp_path}/sync", "--logdir", tmp_path / "run"]
    told = run(*torchrun, "legacy", "train_imagenet_nv.py", data, *TINY, *old).ok().err
    assert told.count("Packing train") == told.count("--dist-url no longer") == 1
    assert "on 2 cpu processes" in told
    assert load_recipe(tmp_path / "run/schedule.toml").ranks == 2
    assert [row.epoch for row in rows_of(tmp_path / "run")] == [0, 1]


@pytest.fixture
def homes(tmp_path):
    """Two machines."""
    for name in "ab":
        (tmp_path / name).mkdir()
    return [tmp_path / "a", tmp_path / "b"]


@pytest.mark.slow
@pytest.mark.parametrize("shared_folder", [False, True])
def test_machines_wait_out_packing_that_outlasts_the_timeout(data, tmp_path, homes, shared_folder):
    slow = (tmp_path if shared_folder else homes[1]) / "packed"
    slow.mkdir()

    def hold_up(_):
        with filelock.FileLock(slow / QUEUE_NAME):
            time.sleep(20)

    command = ["legacy", data, *TINY, "--packed", slow if shared_folder else "packed", "--timeout", 10]
    on_ranks(2, *command, homes=homes, meddle=hold_up).ok()
    assert_same_run(*(home / "runs/imagenet" for home in homes))
    assert [(home / "packed").exists() for home in homes] == [not shared_folder] * 2


def test_a_machine_that_cannot_pack_ends_the_others(data, homes):
    (homes[0] / "imagenet").symlink_to(data)
    (homes[1] / "imagenet").mkdir()
    outcome = on_ranks(2, "legacy", "imagenet", *TINY, homes=homes, meddle=lambda ranks: [x.join() for x in ranks])
    assert outcome.code and outcome.err.count("Error: Found no image set") == 2


@pytest.mark.slow
def test_a_machine_that_dies_while_packing_is_not_waited_for(data, homes):
    (homes[1] / "packed").mkdir()

    def kill(ranks):
        with filelock.FileLock(homes[1] / "packed" / QUEUE_NAME):
            wait_until((homes[0] / "packed/store.json").exists)
            ranks[1].kill()
            ranks[0].join()

    outcome = on_ranks(2, "legacy", data, *TINY, "--packed", "packed", "--timeout", 8, homes=homes, meddle=kill)
    outcome.refused("lost the other ranks before training began")
