"""The examples that use the Loader in a loop of their own. A tiny ResNet stands in for ResNet-18."""

import re
import runpy

import pytest
import tiny
import torch
import torchvision
from support import ROOT

from fastimagenet import Loader

pytestmark = pytest.mark.filterwarnings("ignore:::lightning")


@pytest.fixture
def example(monkeypatch):
    monkeypatch.setattr(torchvision.models, "resnet18", lambda num_classes=1000: tiny.stock(num_classes))
    for name in ("PL_GLOBAL_SEED", "PL_SEED_WORKERS"):  # so that what Lightning sets is undone
        monkeypatch.setenv(name, "0")
    return lambda name: runpy.run_path(str(ROOT / "examples" / f"{name}.py"))


def test_two_views_learns(example, store, capsys):
    example("two_views")["main"]([str(store), "--epochs=6", "--size=16", "--batch=32"])
    *losses, top1 = map(float, re.findall(r"\d+\.\d+", capsys.readouterr().out))
    assert len(losses) == 6
    assert losses[-1] < losses[0] - 0.2
    assert top1 > 15  # chance is 10


def test_lightning_resumes_to_the_weights_of_an_unbroken_run(example, store, tmp_path):
    pytest.importorskip("lightning")
    main = example("lightning_loop")["main"]

    def train(run, epochs):
        return main([str(store), str(tmp_path / run), f"--epochs={epochs}", "--size=16", "--batch=50"])

    unbroken = train("unbroken", 4)

    def crash(module, *_):
        if module.global_step == 5:
            raise KeyError

    with pytest.MonkeyPatch.context() as patch, pytest.raises(KeyError):
        patch.setattr("lightning.LightningModule.on_train_batch_start", crash)
        train("resumed", 4)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("lightning.seed_everything", lambda _: torch.manual_seed(1))  # starting afresh would show
        resumed = train("resumed", 4)
    assert resumed.global_step == 8
    torch.testing.assert_close(resumed.model.state_dict(), unbroken.model.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("saved_at", [4, 6, 8, "the end of an epoch"])
def test_lightning_resumes_at_the_next_batch(store, tmp_path, saved_at):
    lightning = pytest.importorskip("lightning")

    class Recorder(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.weight, self.seen = torch.nn.Parameter(torch.ones(())), []

        def training_step(self, batch):
            self.seen.append(batch.indices.tolist())
            return self.weight * 1

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.1)

    def fit(checkpoint=None, **when):
        saver = lightning.pytorch.callbacks.ModelCheckpoint(tmp_path, "{step}", save_top_k=-1, **when)
        quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
        trainer = lightning.Trainer(accelerator="cpu", max_epochs=4, callbacks=[saver], **quiet)
        trainer.fit(model := Recorder(), Loader(store, size=16, batch=25, indices=True), ckpt_path=checkpoint)
        return model.seen

    when, step = ({"every_n_train_steps": 2}, saved_at) if isinstance(saved_at, int) else ({}, 8)
    loader = Loader(store, size=16, batch=25, indices=True)
    expected = [batch.indices.tolist() for _ in range(4) for batch in loader]
    assert fit(**when) == expected
    assert fit(tmp_path / f"step={step}.ckpt", **when) == expected[step:]
