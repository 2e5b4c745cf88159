"""The code that travels with a job: this installation, and the user's own modules."""

import base64
import functools
import hashlib
import io
import logging
import os
import sys
import tarfile
import zlib
from collections.abc import Iterable, Iterator
from pathlib import Path

from fastimagenet import __version__, user_code
from fastimagenet.errors import UserError, some_of
from fastimagenet.launchers.job import UserFiles
from fastimagenet.recipe import Recipe, builtin_recipes

log = logging.getLogger(__name__)

ROOT = Path(__file__).parents[1]
# What training needs, which is all but the charts' large converter. A test compares this with pyproject.toml.
REQUIRED = (
    *("boto3", "filelock", "isal", "jinja2", "mpmath", "numba", "numpy", "pillow", "psutil"),
    *("pydantic", "pyyaml", "rich", "safetensors", "simplejpeg", "tomli-w", "torch", "torchvision", "typer"),
)
# A Slurm script carries the files, and by default may have 4 MB.
MAX_BYTES = 2 << 20
_SUFFIXES = (".py", ".html", ".js", ".toml", ".txt")


@functools.cache
def code_version() -> str:
    """The version, and a digest of the code: two checkouts can differ under one version number."""
    digest = hashlib.sha256(b"".join(path.read_bytes() for path in _sources().values()))
    return f"{__version__}+{digest.hexdigest()[:8]}"


def as_tarball() -> bytes:
    files = _sources() | {f"recipe/builtin/{path.name}": path for path in builtin_recipes().values()}
    content = io.BytesIO()
    with tarfile.open(fileobj=content, mode="w:gz", dereference=True) as archive:
        for name, path in files.items():
            archive.add(path, f"fastimagenet/{name}")
    return content.getvalue()


def collect(recipe: Recipe, limited: bool = True) -> UserFiles:
    """Return the files of the code that `recipe` names. Modules that are installed, or not here, are left out."""
    found = _find(recipe)
    paths = sorted((Path(root, name) for root in found for name in found[root]), key=os.path.getsize, reverse=True)
    if limited and (total := sum(map(os.path.getsize, paths))) > MAX_BYTES:
        raise UserError(
            f"Your code has {total:,} bytes, and a launch sends at most {MAX_BYTES >> 20} MiB. The largest files are "
            f"{some_of(paths, 3)}. Import less, or install it with pip (not editable), here and on the nodes."
        )
    return {
        root: {name: base64.b64encode(zlib.compress(Path(root, name).read_bytes())).decode() for name in names}
        for root, names in found.items()
    }


def describe(files: UserFiles) -> Iterator[str]:
    for root, contents in files.items():
        yield from (f"# Sends {Path(root, name)} ({len(_decode(each)):,} bytes)" for name, each in contents.items())


def unpack(files: UserFiles, recipe: Recipe, scratch: Path) -> dict[str, str]:
    """Write `files` under `scratch`. Return the folders to import from first, each with its name on the launcher."""
    sent = [{name: _decode(each) for name, each in contents.items()} for contents in files.values()]
    # A node's own copy is better if it is the same, since data files and other modules may lie beside it.
    own = _as_ranks_see_it(recipe)
    if all(contents in own for contents in sent):
        return {}
    log.info("Using the copy of %s that the launcher sent.", some_of(name for contents in sent for name in contents))
    for number, contents in enumerate(sent):
        for name, content in contents.items():
            (scratch / str(number) / name).parent.mkdir(parents=True, exist_ok=True)
            (scratch / str(number) / name).write_bytes(content)
    return {str(scratch / str(number)): root for number, root in enumerate(files)}


def search_path(folders: Iterable[str]) -> str:
    """Return a PYTHONPATH that begins with `folders`.

    It needs Python's safe path, or the current folder comes first, where an old copy of the user's code may be.
    """
    return os.pathsep.join(filter(None, [*folders, os.curdir, os.environ.get("PYTHONPATH")]))


def _sources() -> dict[str, Path]:
    """The built-in recipes are left out, since only a wheel has them inside the package."""
    paths = (path for path in sorted(ROOT.rglob("*")) if path.suffix in _SUFFIXES)
    return {str(path.relative_to(ROOT)): path for path in paths if not path.is_relative_to(ROOT / "recipe/builtin")}


def _find(recipe: Recipe) -> dict[str, list[str]]:
    found: dict[str, set[str]] = {}
    for _, reference in recipe.user_code():
        for name, path in user_code.source_files(reference).items():
            if not user_code.is_installed(path):
                found.setdefault(str(path.parents[len(Path(name).parts) - 1]), set()).add(name)
    return {root: sorted(found[root]) for root in map(os.path.abspath, sys.path) if root in found}


def _as_ranks_see_it(recipe: Recipe) -> list[dict[str, bytes]]:
    sys.path.insert(0, os.getcwd())  # ranks run under `python -m`
    try:
        return [{name: Path(root, name).read_bytes() for name in names} for root, names in _find(recipe).items()]
    finally:
        del sys.path[0]


def _decode(text: str) -> bytes:
    return zlib.decompress(base64.b64decode(text))
