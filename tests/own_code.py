"""A user's objective in a package of their own, for launches that have to send it."""

import json
import random

from fastimagenet import user_code

REFERENCE = "mine.loss:objective"
SET_OBJECTIVE = f"--set=objective={REFERENCE}"
_LOSS = """import torch.nn.functional as F

from .scale import scale


def objective(network, batch):
    return scale() * F.cross_entropy(network(batch.images).float(), batch.targets)
"""


def write_objective(folder, scale="1", padding=0):
    """With a scale of 1 it equals the built-in objective. `padding` adds that many bytes of comment."""
    (folder / "mine").mkdir(exist_ok=True)
    (folder / "mine/__init__.py").write_text(f"# {random.Random(0).randbytes(padding // 2).hex()}\n")
    (folder / "mine/loss.py").write_text(_LOSS)
    (folder / "mine/scale.py").write_bytes(
        f"# coding: latin-1\r\ndef scale():  # é\r\n    return {scale}\r\n".encode("latin-1")
    )


def digest_in(folder, monkeypatch):
    """What a local run in `folder` would record."""
    with monkeypatch.context() as patch:
        patch.syspath_prepend(folder)
        return user_code.file_digests(REFERENCE)


def recorded_digest(run):
    return json.loads((run / "run.json").read_text())["code"][f"objective {REFERENCE}"]["files"]
