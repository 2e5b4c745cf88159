"""Nearest neighbours and logistic regression on features, held against scikit-learn."""

import logging

import numpy as np
import pytest
import torch
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import log_loss
from sklearn.neighbors import KNeighborsClassifier

from fastimagenet.inference import classifiers
from fastimagenet.inference.classifiers import fit_linear, knn_choices


def blobs(seed, count=300, classes=5, width=12):
    """Classes that overlap, in features that are correlated, of unequal scales, and far from zero."""
    random = np.random.default_rng(seed)
    labels = random.integers(classes, size=count)
    plain = random.normal(size=(classes, width))[labels] + 1.5 * random.normal(size=(count, width))
    mixed = plain @ random.normal(size=(width, width)) * np.logspace(-1, 0.5, width)
    return (mixed + 3).astype(np.float32), labels


def every(step, count, device="cpu"):
    return torch.arange(count, device=device) % step == 0


@pytest.fixture
def small_chunks(monkeypatch):
    """Of which two are held, and the others are read again in each pass."""
    monkeypatch.setattr(classifiers, "CHUNK_ROWS", 64)
    monkeypatch.setattr(classifiers, "HELD_ON_CPU", 2 * 64 * 12 * 4)


@pytest.mark.parametrize(("seed", "neighbours"), [(0, 20), (1, 1), (2, 70), (3, 1000)])
def test_the_neighbours_choose_as_scikit_learns(device, small_chunks, seed, neighbours):
    features, labels = blobs(seed, 330)
    reference = KNeighborsClassifier(min(neighbours, 200), metric="cosine", weights=lambda d: np.exp((1 - d) / 0.07))
    expected = reference.fit(features[:200], labels[:200]).predict(features[200:])
    known = torch.tensor(labels[:200], device=device)
    assert knn_choices(features[:200], known, features[200:], 5, neighbours).tolist() == expected.tolist()


@pytest.mark.parametrize(("classes", "whitened"), [(5, 4096), (5, 0), (2, 4096)])
def test_the_fit_is_scikit_learns_minimum(device, small_chunks, monkeypatch, classes, whitened):
    monkeypatch.setattr(classifiers, "MAX_WHITENED_WIDTH", whitened)
    features, labels = blobs(classes, classes=classes)
    fitted = fit_linear(features, torch.tensor(labels, device=device), classes, every(5, 300, device))
    reference = LogisticRegression(C=fitted.c * (2 if classes == 2 else 1), solver="newton-cholesky", tol=1e-10)
    expected = reference.fit(features.astype(float), labels).predict_proba(features)
    found = (torch.tensor(features) @ fitted.weight.cpu().T + fitted.bias.cpu()).softmax(1)
    np.testing.assert_allclose(found, expected, atol=2e-3)


def test_the_regularisation_has_the_lowest_loss_on_rows_that_were_left_out():
    features, labels = blobs(0, 150, width=40)
    held = every(3, 150).numpy()

    def loss(c):
        model = LogisticRegression(C=c, solver="newton-cholesky").fit(features[~held].astype(float), labels[~held])
        return log_loss(labels[held], model.predict_proba(features[held].astype(float)))

    choices = np.array(classifiers.C_VALUES) / features.var(0).sum()
    best = min(choices, key=loss)
    assert choices[0] < best < choices[-1]
    assert fit_linear(features, torch.tensor(labels), 5, torch.tensor(held)).c == pytest.approx(best, rel=1e-4)


@pytest.mark.parametrize("scale", [1e-4, 1e4])
def test_the_scale_of_the_features_changes_no_answer(scale):
    features, labels = blobs(1)

    def probabilities(rows):
        fitted = fit_linear(rows, torch.tensor(labels), 5, every(5, 300))
        return (torch.tensor(rows) @ fitted.weight.T + fitted.bias).softmax(1)

    torch.testing.assert_close(probabilities(features * scale), probabilities(features), rtol=0, atol=2e-3)


def test_constant_features_and_a_class_without_images_give_the_commonest_class():
    fitted = fit_linear(np.ones((9, 3), np.float32), torch.tensor([0, 2, 2] * 3), 3, every(4, 9))
    found = (fitted.weight.sum(1) + fitted.bias).softmax(0)
    torch.testing.assert_close(found, torch.tensor([1 / 3, 0, 2 / 3]), rtol=0, atol=1e-3)


def test_what_is_not_tuned_or_has_not_converged_is_said(monkeypatch):
    said = []
    monkeypatch.setattr(logging.getLogger(classifiers.__name__), "warning", lambda text, *_: said.append(text))
    features, labels = blobs(0)
    monkeypatch.setattr(classifiers, "MAX_PASSES", 3)
    fit_linear(features, torch.tensor(labels), 5, torch.zeros(300, dtype=torch.bool))
    assert ["not tuned" in said[0], "not converged" in said[1]] == [True, True]


def test_no_tensor_grows_with_the_features(small_chunks):
    features, labels = blobs(0, 2000)
    labels = torch.tensor(labels)
    with torch.profiler.profile(profile_memory=True) as profile:
        knn_choices(features, labels, features[:200], 5)
        classifiers.Regression(features, labels, 5).loss(torch.zeros(5, 13).double(), every(2, 2000))
    assert 0 < max(each.self_cpu_memory_usage for each in profile.events()) <= features.nbytes / 4
