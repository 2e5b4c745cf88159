"""Write the reference pages that are made from the code: `python docs/generate.py`."""

import ast
import inspect
import itertools
import json
import pkgutil
import re
import subprocess
import sys
import textwrap
from collections.abc import Iterator
from pathlib import Path

import griffe
from pydantic import BaseModel

import fastimagenet
from fastimagenet.recipe.keys import FOLLOWS, Phase, RecipeKeys

NOTICE = "<!-- `make docs` writes this page from the code. -->"
# Recipe's other methods are for our own use.
PUBLIC_METHODS = {"Recipe": ("load", "replace")}


def commands() -> Iterator[str]:
    command = [sys.executable, "-m", "typer", "fastimagenet.cli.app", "utils", "docs", "--name", "fastimagenet"]
    text = subprocess.run([*command, "--title", "Commands"], check=True, stdout=subprocess.PIPE, text=True).stdout
    text = re.sub(r"(?m)^\* `--help`.*\n", "", text).replace("**Options**:\n\n\n", "")
    # Typer cuts the lines of these lists short, and shows `launch node`, which only the launchers call.
    text = re.sub(r"(?m)^\*\*Commands\*\*:\n\n(\* .*\n)+", "", text)
    text = re.sub(r"(?ms)^### `fastimagenet launch node`.*?(?=^#|\Z)", "", text)
    text = re.sub(r"legacy \[OPTIONS\]\n```", r"\g<0>\n\n[The 2018 command line](legacy.md) has its flags.", text)
    yield re.sub(r"(?m)^Example: (.*)", r"Example: `\1`", text).strip()


def recipe_keys() -> Iterator[str]:
    yield "# Recipe keys\n"
    yield "A recipe's file has the keys of the whole run at its top, and then a `[[phase]]` table for each phase."
    yield "A key that a phase leaves out carries over from the phase before."
    yield from _section("Phases")
    yield from _keys(Phase)
    yield from _keys(RecipeKeys)


def _keys(table: type[BaseModel]) -> Iterator[str]:
    """Yield a row for each field that has a docstring. A comment on a line of its own begins a section."""
    source = inspect.getsource(table)
    lines = source.splitlines()
    body = ast.parse(source).body[0].body
    for field, below in itertools.pairwise(body):
        if not (isinstance(field, ast.AnnAssign) and isinstance(below, ast.Expr)):
            continue
        if heading := re.fullmatch(r" +# (.*)", lines[field.lineno - 3]):
            yield from _section(heading[1])
        name = field.target.id
        declared = table.model_fields[name]
        if name in FOLLOWS:
            default = f"as `{FOLLOWS[name]}`"
        elif declared.is_required():
            default = "required"
        else:
            default = "none" if declared.default in (None, "", (), {}) else f"`{json.dumps(declared.default)}`"
        yield f"| `{name}` | {default} | {' '.join(below.value.value.split())} | {declared.description} |"


def _section(title: str) -> Iterator[str]:
    yield f"\n## {title}\n\n| key | default | meaning | values |\n|---|---|---|---|"


def python_api() -> Iterator[str]:
    options = {"warnings": False, "returns_multiple_items": False, "returns_named_value": False}
    package = griffe.load("fastimagenet", docstring_parser="google", docstring_options=options, resolve_aliases=True)
    yield "# Python API\n"
    yield "These are the names that `import fastimagenet` gives. Any other name in the package may change."
    names = [name for name in fastimagenet.__all__ if not name.startswith("_")]
    for name in sorted(names, key=lambda name: (name[0].isupper(), name)):
        yield from _described(package[name], "##")
        if name.endswith("Score"):
            yield from _described(package[f"inference.evaluate.{name.replace('Score', 'Evaluation')}"], "##")


def _described(item: griffe.Alias | griffe.Object, heading: str) -> Iterator[str]:
    yield f"\n{heading} `{item.name}`\n" if heading == "##" else f"\n{heading} `{item.parent.name}.{item.name}`\n"
    if item.is_function or ("__init__" in item.members and item["__init__"].lineno):
        yield f"```python\n{_signature(item)}\n```\n"
    for section in item.docstring.parsed:
        if isinstance(section.value, str):
            yield f"{section.value}\n"
        else:
            yield f"**{section.kind.value.capitalize()}**\n"
            for each in section.value:
                if section.kind is griffe.DocstringSectionKind.returns:
                    yield re.sub(r"(?m)^ {4}", "", each.description)
                else:
                    yield f"- {_label(each)}: {' '.join(each.description.split())}"
            yield ""
    if item.is_class:
        for name in PUBLIC_METHODS.get(item.name, item.members):
            if not name.startswith("_") and item[name].docstring:
                yield from _described(item[name], "###")


def _label(entry: griffe.DocstringElement) -> str:
    """Where several attributes share a line, griffe takes all but the first for its type."""
    name = getattr(entry, "name", "") or str(entry.annotation)
    names = f"{name} {entry.annotation}" if name.endswith(",") else name
    return ", ".join(f"`{each}`" for each in re.findall(r"[\w*.]+", names))


def _signature(item: griffe.Alias | griffe.Object) -> str:
    """Return the call as a user writes it, without the types, which are mostly names of our own."""
    parameters = inspect.signature(
        pkgutil.resolve_name(item.path if item.is_function else f"{item.path}.__init__")
    ).parameters
    bare = [each.replace(annotation=each.empty) for name, each in parameters.items() if name != "self"]
    return textwrap.fill(f"{item.name}{inspect.Signature(bare)}", 100, subsequent_indent="    ")


def pages() -> dict[Path, str]:
    writers = {"commands.md": commands, "recipe-keys.md": recipe_keys, "python.md": python_api}
    texts = {name: re.sub(r"\n{3,}", "\n\n", "\n".join(write())).strip() for name, write in writers.items()}
    return {Path(__file__).parent / "reference" / name: f"{NOTICE}\n\n{text}\n" for name, text in texts.items()}


if __name__ == "__main__":
    for path, text in pages().items():
        path.write_text(text, encoding="utf-8")
