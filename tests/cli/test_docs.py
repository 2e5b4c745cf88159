"""The manual's commands and programs, and the examples in --help, run as written but for the size of the job."""

import functools
import itertools
import re
import shlex
import shutil
import sys
from pathlib import Path

import pytest
import typer
from support import ROOT, rows_of, run
from tagged import draw_tagged

import fastimagenet
from fastimagenet.cli.app import app
from fastimagenet.recipe import Phase, Recipe, builtin_recipes, load_recipe, parse_recipe

PAGES = {
    str(path.relative_to(ROOT)): path.read_text() for path in (ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md")))
}
# One has signatures, and the other the examples of --help, which have a test of their own.
GENERATED = ("docs/reference/python.md", "docs/reference/commands.md")
WRITTEN = {name: page for name, page in PAGES.items() if name not in GENERATED}
SMALL = ["--set=ranks=1", "--set=batch=100", "--set=size=32", "--set=source=32", "--set=precision=fp32"]
SMALL_ARCH = "shufflenet_v2_x0_5"
TINY = f"arch = '{SMALL_ARCH}'\nranks = 1\n[[phase]]\nepochs = 1\nsize = 32\nbatch = 50\nlr = 0.1\n"
SMALL_PROGRAM = {'"cuda"': '"cpu"', "batch=512": "batch=50", ' "imagenette-cpu"': ' "mine.toml"'}
# These need machines, a download or files of their own, and have tests that supply them. Here they are only parsed.
PARSED_ONLY = (
    "demo",
    "launch status",
    "launch logs",
    "launch stop",
    "timm:resnet50",
    "resnet50.pth",
    "hf:",
)


def commands_of(group, path=()):
    for name, command in getattr(group, "commands", {}).items():
        if not command.hidden:
            yield (*path, name), command
            yield from commands_of(command, (*path, name))


COMMANDS = dict(commands_of(typer.main.get_command(app)))


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page, re.DOTALL | re.MULTILINE)


def command_lines(page):
    lines = "".join(blocks(page, "sh")).replace("\\\n", " ").splitlines()
    return [found[1] for line in lines if (found := re.match(r"(?:torchrun .*-m )?fastimagenet (.*)", line))]


@pytest.fixture(scope="module")
def prepared(shapes, tmp_path_factory):
    """A folder with a store that has the sizes of the manual, and a finished run."""
    from fastimagenet import train
    from fastimagenet.data.sources.detect import open_source
    from fastimagenet.data.store.pack import pack

    folder, sizes = tmp_path_factory.mktemp("manual"), [32, 160, "full"]
    pack(open_source(shapes), folder / "DATA", {"train": sizes, "val": sizes})
    (folder / "mine.toml").write_text(TINY)
    train(folder / "DATA", str(folder / "mine.toml"), folder / "RUN", device="cpu")
    shutil.copytree(folder / "RUN", folder / "runs/first")
    shutil.copytree(folder / "RUN", folder / "runs/mixup/earlier")
    tags = draw_tagged(folder / "photos", train=100, val=0)
    rows = (f"{Path(name).name},{'|'.join(names)}\n" for name, names in tags.items())
    (folder / "labels.csv").write_text("filename,labels\n" + "".join(rows))
    for picture in list(folder.glob("photos/train/*")):
        picture.rename(folder / "photos" / picture.name)
    (folder / "photos/train").rmdir()
    shutil.copytree(ROOT / "launch", folder / "launch")
    shutil.copy(ROOT / "launch/ssh.toml", folder / "CLUSTER.toml")
    shutil.copy(folder / "RUN/log.tsv", folder / "other.tsv")
    (folder / "console.log").write_text("~~epoch\thours\ttop1\ttop5\n~~0\t0.01\t4.2\t12.4\n")
    return folder


@pytest.fixture
def follow(cli, prepared, shapes, tmp_path, monkeypatch):
    """Runs one of the manual's lines, in a copy of `prepared`."""
    here = shutil.copytree(prepared, tmp_path / "here")
    monkeypatch.chdir(here)
    monkeypatch.syspath_prepend(here)
    monkeypatch.delitem(sys.modules, "mine", raising=False)
    (here / "pictures").symlink_to(shapes / "train")
    shutil.copy(next(shapes.glob("val/*/*")), here / "new.jpg")
    places = {"~/imagenet": shapes, "/data/packed": "DATA"}

    def follow_line(line):
        line, _, saved_as = line.partition(" > ")
        words = [str(places.get(word, word)) for word in shlex.split(line, comments=True)]
        if any(mark in line for mark in PARSED_ONLY):
            path = next(path for path in (tuple(words[:2]), tuple(words[:1])) if path in COMMANDS)
            COMMANDS[path].make_context(line, words[len(path) :])
            return
        # Each is shown as the start of a run.
        outs = [word for option, word in itertools.pairwise(words) if option in ("--out", "--save-dir")]
        for folder in outs if words[0] in ("train", "legacy", "launch") else ():
            shutil.rmtree(folder, ignore_errors=True)
        with pytest.MonkeyPatch.context() as patch:
            if words[0] in ("launch", "sweep"):
                patch.setenv("PATH", "")  # or the dry run would try the example's hosts
            printed = cli(*words, *on_a_small_scale(words)).ok().out
        if words[0] == "launch" and outs == ["runs/first"]:  # in place of what the dry run did not write
            shutil.copytree(prepared / "RUN", "runs/first")
        if saved_as:
            (here / saved_as).write_text(printed)

    return follow_line


def on_a_small_scale(words):
    if words[0] in ("launch", "sweep"):
        return ["--dry-run"]
    if words[0] not in ("train", "doctor", "legacy") or "--print-schedule" in words or words == ["doctor"]:
        return []
    more = [
        *SMALL,
        "--set=epochs=1",
        "--set=rect_val=false",
        "--device=cpu",
        *["--seconds=0.1"] * (words[0] == "doctor"),
    ]
    if not any(word.startswith("arch=") for word in words):
        more.append(f"--set=arch={SMALL_ARCH}")
    if "fine-tune" in words:
        more.append("--set=warmup_epochs=0.5")
        if not any(word.startswith("pretrained=") for word in words):
            more.append("--set=pretrained=false")  # the slow test of the tutorial downloads them
    return more


@pytest.mark.parametrize(
    "name", [name for name, page in WRITTEN.items() if command_lines(page) or blocks(page, "python")]
)
def test_a_page_can_be_followed(follow, name):
    pytest.importorskip("timm")
    names = {}
    for language, block in re.findall(r"^```(sh|python)\n(.*?)^```", PAGES[name], re.DOTALL | re.MULTILINE):
        if language == "sh":
            for line in command_lines(f"```sh\n{block}```"):
                follow(line)
        elif file := re.match(r"# (\w+\.py)\n", block):
            Path(file[1]).write_text(block)
        else:
            exec(functools.reduce(lambda text, change: text.replace(*change), SMALL_PROGRAM.items(), block), names)


@pytest.mark.slow
def test_the_tutorial_learns_real_pictures(cli, shared, tmp_path, monkeypatch):
    pytest.importorskip("timm")
    monkeypatch.chdir(tmp_path)
    shutil.unpack_archive(shared / "imagenette-96.tar.gz")
    for folder in Path("imagenette-96/train").iterdir():
        Path("pictures", folder.name).mkdir(parents=True)
        for picture in sorted(folder.iterdir())[:30]:
            shutil.copy(picture, Path("pictures", folder.name))
    shutil.copy(min(Path("imagenette-96/val/n03028079").iterdir()), "new.jpg")
    printed = [
        cli(*shlex.split(line)).ok().out for line in command_lines(PAGES["docs/getting-started/own-pictures.md"])
    ]
    assert re.search(r"^new\.jpg .*n03028079", printed[-1], re.MULTILINE)
    assert rows_of(Path("runs/tuned"))[-1].top1 >= 75


@pytest.mark.parametrize("path", COMMANDS, ids=" ".join)
def test_help_has_an_example_that_works(cli, follow, path):
    text = " ".join(cli(*path, "--help").ok().out.partition("Example:")[2].partition("\n\n")[0].split())
    example = re.sub(r"(?<=\w-) (?=\w)", "", text).removeprefix("fastimagenet ")
    assert example.startswith(" ".join(path))
    if not any(example in command_lines(page) for page in WRITTEN.values()) and "--onnx" not in example:
        follow(example)


def test_help_and_report_import_nothing_heavy(prepared):
    for words in (["--help"], ["train", "--help"], ["legacy", "--help"], ["report", prepared / "RUN"]):
        listed = run(sys.executable, "-X", "importtime", "-m", "fastimagenet", *words).ok().err
        imported = {line.rpartition("|")[2].strip() for line in listed.splitlines()}
        assert "typer" in imported
        assert not imported & {"torch", "numba", "numpy", "vl_convert", "boto3", "filelock", "rich.progress"}


def test_links_lead_somewhere():
    for name, page in PAGES.items():
        for file, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page):
            target = (ROOT / name).parent / file if file else ROOT / name
            assert target.exists(), f"{name}: {file}"
            if anchor:
                headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
                anchors = [re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in headings]
                assert anchor in anchors, f"{name}: {file}#{anchor}"


def test_the_index_lists_every_page():
    listed = {f"docs/{file}" for file in re.findall(r"\]\((.*?\.md)\)", PAGES["docs/index.md"])}
    assert listed == set(PAGES) - {"README.md", "docs/index.md"}


def test_every_key_is_in_the_manual():
    keys = {*Recipe.model_fields, *Phase.model_fields} - {"phases", "start_size"}
    assert [key for key in keys if f"`{key}`" not in PAGES["docs/reference/recipe-keys.md"]] == []


@pytest.mark.parametrize("name", ["Prediction", "Result", "Run", "Score", "TrainingBatch"])
def test_every_public_attribute_is_in_the_manual(name):
    section = PAGES["docs/reference/python.md"].partition(f"\n## `{name}`\n")[2].partition("\n## ")[0]
    fields = [field for field in getattr(fastimagenet, name).__annotations__ if not field.startswith("_")]
    assert fields
    assert [field for field in fields if f"`{field}`" not in section] == []


def test_the_manual_has_each_built_in_cost():
    page = PAGES["docs/reference/recipes.md"]
    for name in builtin_recipes():
        assert re.search(rf"^\| `{name}` \|.*\| {load_recipe(name).cost:.1f} \|", page, re.MULTILINE), name


def test_the_example_recipe_is_valid():
    assert parse_recipe(blocks(PAGES["docs/guides/write-a-recipe.md"], "toml")[0]).epochs == 14
