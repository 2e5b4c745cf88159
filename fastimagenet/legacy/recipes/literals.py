"""Reading the text of --phases. The 2018 scripts evaluated it and the 2019 ones unpickled it; we do neither."""

import ast
import re
import textwrap
import warnings

from fastimagenet.schedule.load import RecipeError

MAX_CHARACTERS = 32_768
EXAMPLE = """--phases "[{'ep':0,'sz':128,'bs':512,'trndir':'-sz/160'}, {'ep':(0,5),'lr':(1.0,2.0)}]\""""
CURLY_QUOTES = re.compile("[\u2018-\u201f]")

_BASE64 = re.compile(r"""(b?['"])?(gA[A-Za-z0-9+/]{2}|[A-Za-z0-9+/]{24})[A-Za-z0-9+/=\s]*['"]?""")
_NOT_LITERAL = (ast.BinOp, ast.Name, ast.Call, ast.Attribute, ast.Subscript)


def read_literals(text: str) -> object:
    text = text.replace("\N{NO-BREAK SPACE}", " ").strip()
    if _BASE64.fullmatch(text):
        raise RecipeError(
            "--phases looks like a base64 pickle, which is never loaded here, since a pickle can run any code. "
            f"Print the list in the launcher that made it, and give that text, such as {EXAMPLE}."
        )
    if len(text) > MAX_CHARACTERS:
        raise RecipeError(f"--phases is too long: over {MAX_CHARACTERS:,} characters. Write a TOML recipe instead.")
    try:
        with warnings.catch_warnings(action="ignore"):
            tree = ast.parse(text, mode="eval")
    except (SyntaxError, ValueError, RecursionError, MemoryError) as error:
        if CURLY_QUOTES.search(text):
            raise RecipeError("--phases has curly quotes, as word processors make. Retype them as ' and \".") from None
        cause = error.msg if isinstance(error, SyntaxError) else "it cannot be parsed"
        raise RecipeError(f"--phases is not a Python list: {cause}. Write it like {EXAMPLE}.") from None
    try:
        return ast.literal_eval(tree)
    except (ValueError, TypeError, OverflowError, RecursionError, MemoryError):
        culprit = next((node for node in ast.walk(tree) if isinstance(node, _NOT_LITERAL)), tree.body)
        shown = textwrap.shorten((ast.get_source_segment(text, culprit) or "")[:60], 60)
        raise RecipeError(
            f"--phases is read as literals and never evaluated, so it cannot hold `{shown}`. Work out any "
            f"arithmetic, and write only numbers, quoted strings, True and False, like {EXAMPLE}."
        ) from None
