"""Class weights and the built-in distillation, against torch's own functions."""

import numpy as np
import pytest
import tiny
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from support import metrics_of

import fastimagenet as fi
from fastimagenet.data.loader.transfer import Normalisation
from fastimagenet.recipe import load_recipe
from fastimagenet.training.objective import Distillation, RecipeLoss, class_weights_for


@given(st.lists(st.integers(0, 5), min_size=1, max_size=40), st.sampled_from(["cross-entropy", "bce"]))
def test_balanced_weights_make_the_loss_a_mean_over_the_classes(labels, kind):
    recipe, labels = load_recipe("demo", {"class_weights": "balanced", "loss": kind}), torch.tensor(labels)
    logits = torch.randn(len(labels), 6, generator=torch.Generator().manual_seed(0))
    weighted, plain = RecipeLoss(recipe, class_weights_for(recipe, labels.numpy(), 6)), RecipeLoss(recipe)
    by_class = [plain.of_logits(logits[labels == each], labels[labels == each]).item() for each in labels.unique()]
    for targets in (labels, F.one_hot(labels, 6).float()):
        assert weighted.of_logits(logits, targets).item() == pytest.approx(np.mean(by_class), rel=1e-5)


def test_the_teacher_gets_its_own_normalisation_and_its_classes_are_matched_by_name(quick_train, store, tmp_path):
    quick_train("teacher")
    keys = {"teacher": str(tmp_path / "teacher"), "teacher_arch": "tiny:resnet", "distill_temperature": 3.0}
    recipe, names = load_recipe("demo", keys | {"distill_weight": 0.25}), fi.Loader(store, size=16).classes
    halves, usual = Normalisation(mean=(0.5,) * 3, std=(0.5,) * 3), Normalisation()
    objective = Distillation(recipe, RecipeLoss(recipe), [names[7], names[2], names[4]], halves).eval()
    pixels, labels, student = torch.rand(6, 3, 16, 16), torch.arange(6) % 3, tiny.without_dropout(3)
    found = objective(student, fi.TrainingBatch(2 * pixels - 1, labels, labels, None, None, None))

    mean, std = torch.tensor([usual.mean, usual.std])[..., None, None]
    taught = (fi.load_model(tmp_path / "teacher", "tiny:resnet")((pixels - mean) / std)[:, [7, 2, 4]] / 3).softmax(1)
    logits = student(2 * pixels - 1)
    divergence = (taught * (taught.log() - (logits / 3).log_softmax(1))).sum(1).mean()
    torch.testing.assert_close(found["loss"], 0.75 * F.cross_entropy(logits, labels) + 0.25 * 9 * divergence)
    with pytest.raises(fi.UserError, match="does not name zebra"):
        Distillation(recipe, RecipeLoss(recipe), [names[0], "zebra"], usual)

    quick_train("student", keys | {"precision": "fp16", "mixup": 0.2}, half_on_cpu=True, seed=1)
    for each in metrics_of(tmp_path / "student", "steps"):
        assert each["loss"] == pytest.approx((each["label_loss"] + each["distillation_loss"]) / 2, rel=1e-4)
