"""The user's own code: named in a recipe as `module:function`, or handed to `train` as an object."""

import ast
import functools
import hashlib
import importlib
import inspect
import os
import pkgutil
import re
import site
import sys
import sysconfig
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from importlib.machinery import PathFinder
from pathlib import Path
from typing import Any

from fastimagenet.errors import UserError, raised_by_user, user_files

# What comes before the colon in names such as timm:resnet50, which are a library's and not the user's.
LIBRARY_PREFIXES = ("timm:", "torch:", "hf:")

_supplied: dict[tuple[str, str], Any] = {}
_imported: dict[
    str, tuple[Any, dict[str, str]]
] = {}  # by reference: the code, and the digests of its files at the time


def is_reference(name: str) -> bool:
    """Whether `name` has the form `module:function`, so that using it imports the user's code."""
    return ":" in name and not name.startswith(LIBRARY_PREFIXES)


def reference_to(code: Any) -> str:
    """Return the `module:name` that a recipe records for a function, a class, or an instance of one."""
    definition = _definition_of(code)
    module = re.sub(r"[^\w.]", "_", str(definition.__module__))  # code run from a path can have any module name
    return f"{module}:{definition.__qualname__}"


@contextmanager
def supplying(objects: Mapping[str, Any]) -> Iterator[dict[str, str]]:
    """Give each object a reference, by recipe key. Within this, `load` finds the object without importing it."""
    references = {key: reference_to(code) for key, code in objects.items()}
    _supplied.update({(key, references[key]): code for key, code in objects.items()})
    try:
        yield references
    finally:
        for entry in references.items():
            _supplied.pop(entry, None)


def is_supplied(key: str, reference: str) -> bool:
    """Whether the recipe's `key` stands for an object that a program handed over."""
    return (key, reference) in _supplied


def load(key: str, reference: str) -> Any:
    """Return the object that the recipe's `key` names. An error within the user's module keeps its traceback."""
    user_files.update(map(str, source_files(reference).values()))
    code = _supplied[key, reference] if is_supplied(key, reference) else _import(key, reference)
    if not is_supplied(key, reference) and _imported.get(reference, (None,))[0] is not code:
        _imported[reference] = code, file_digests(reference)
    note_files_of(code)
    return code


def note_files_of(code: Any) -> None:
    """Make errors that pass through `code` keep their tracebacks."""
    definition = _definition_of(code)
    # A class from a notebook has no file, but its methods do.
    for each in vars(definition).values() if inspect.isclass(definition) else [definition]:
        if inspect.isfunction(each):
            user_files.add(inspect.unwrap(each).__code__.co_filename)


def load_callable(key: str, reference: str, *parameters: str) -> Any:
    """Return something that can be called with `parameters`. A class is first instantiated, with no arguments."""
    code = load(key, reference)
    if inspect.isclass(code):
        require_signature(key, reference, code)
        code = code()
    require_signature(key, reference, getattr(code, "forward", code), *parameters)
    return code


def require_signature(key: str, reference: str, code: Any, *parameters: str) -> None:
    try:
        inspect.signature(code).bind(*parameters)
    except TypeError:
        call = f"{reference.partition(':')[2]}({', '.join(parameters)})"
        raise UserError(f"{key} {reference!r} cannot be called as {call}. Make it take exactly that.") from None


def file_digests(reference: str, installed: bool = True) -> dict[str, str]:
    """Return a digest for each of the `source_files`, which comments and layout do not change."""
    files = {name: path for name, path in source_files(reference).items() if installed or not is_installed(path)}
    return {name: hashlib.sha256(_without_comments(path)).hexdigest()[:16] for name, path in files.items()}


def digests_when_imported(key: str, reference: str) -> dict[str, str] | None:
    """Return those of the code that an earlier run in this process imported, if Python would use that again."""
    if reference in _imported and reference.partition(":")[0] in sys.modules:
        code, then = _imported[reference]
        return then if _import(key, reference) is code else None
    return None


def _without_comments(path: Path) -> bytes:
    try:
        return ast.unparse(ast.parse(path.read_bytes())).encode()
    except (SyntaxError, ValueError, RecursionError):  # importing it reports the first two
        return path.read_bytes()


def source_files(reference: str) -> dict[str, Path]:
    """Return the files of the named module and of all that it imports from the same folder, without running them.

    The keys are paths relative to that folder. A module that pip installed gives only its own file.
    """
    module = reference.partition(":")[0]
    root = next((each for each in _search_path() if PathFinder.find_spec(module.partition(".")[0], [each])), None)
    if root is None or module == "__main__":
        return {}
    found: dict[str, Path] = {}
    pending = [module]
    while pending:
        for path in _files_of(pending.pop(), Path(root)):
            name = path.relative_to(root)
            if str(name) not in found and name.parts[0] != "fastimagenet":
                found[str(name)] = path
                pending += [] if is_installed(path) else _imports_in(path, name.parts[:-1])
    return found


def is_library_code(code: Any) -> bool:
    """Whether a function, class or module is Python's, ours, or from a package that pip installed."""
    module = inspect.getmodule(code)
    if module is None or module.__name__ == "__main__":
        return False
    file = getattr(module, "__file__", None)
    return not file or module.__name__.startswith("fastimagenet.") or is_installed(Path(file))


@functools.cache
def is_installed(path: Path) -> bool:
    folders = [sysconfig.get_path("stdlib"), *site.getsitepackages(), site.getusersitepackages()]
    # A cluster's modules, or a .pth file, may add the packages of another Python.
    return any(map(path.is_relative_to, folders)) or not {"site-packages", "dist-packages"}.isdisjoint(path.parts)


def _search_path() -> list[str]:
    if os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())  # as `python -m` would have it, but shadowing nothing
    importlib.invalidate_caches()
    return [os.path.abspath(each) for each in sys.path]


def _import(key: str, reference: str) -> Any:
    try:
        return pkgutil.resolve_name(reference)
    except (ImportError, AttributeError, ValueError, SyntaxError) as error:
        if raised_by_user(error):
            raise
        raise UserError(
            f"Cannot load {key} {reference!r}: {error}. Write module:function, with the module in the current folder "
            "or on PYTHONPATH."
        ) from None


def _definition_of(code: Any) -> Any:
    code = getattr(code, "func", code)  # of a functools.partial
    return code if inspect.isroutine(code) or inspect.isclass(code) else type(code)


def _files_of(module: str, root: Path) -> Iterator[Path]:
    """Yield the files under `root` that importing `module` runs: its packages' and its own."""
    for part in filter(str.isidentifier, module.split(".")):
        root = root / part
        yield from filter(Path.is_file, (root / "__init__.py", root.with_suffix(".py")))


def _imports_in(path: Path, package: tuple[str, ...]) -> Iterator[str]:
    with suppress(SyntaxError, ValueError):  # importing it reports that
        for node in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(node, ast.Import):
                yield from (each.name for each in node.names)
            elif isinstance(node, ast.ImportFrom):
                base = package[: len(package) + 1 - node.level] if node.level else ()
                yield from (".".join([*base, node.module or "", each.name]) for each in node.names)
