"""Classifiers on frozen features: DINO's weighted nearest neighbours, and logistic regression.

Features are read a chunk at a time, so they may be a mapped file that is larger than the memory.
"""

import logging
import math
from collections.abc import Callable, Iterator
from functools import reduce
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F

# The defaults of DINO's eval_knn.py, whose paper reports 20 neighbours.
NEIGHBOURS = 20
TEMPERATURE = 0.07

CHUNK_ROWS = 4096
HELD_ON_CPU = 1 << 30  # bytes

# Values of C for features whose variances add up to 1, from the strongest regularisation to the weakest.
C_VALUES = np.logspace(-1, 6, 15).tolist()
USUAL_C = 100.0
CLEARLY_WORSE = 1.05  # a held-out loss over the best one, which ends the search
# A fit has converged when an iteration lowers the objective by less than this share.
SEARCH_TOLERANCE = 1e-5
FINAL_TOLERANCE = 1e-8
MAX_PASSES = 3000
MAX_WHITENED_WIDTH = 4096  # the cost of whitening grows with its cube

log = logging.getLogger(__name__)


class Chunks:
    """The rows of `features` on the device, after `prepare`. The first ones stay there, as far as there is room."""

    def __init__(
        self, features: np.ndarray, device: torch.device, prepare: Callable[[torch.Tensor], torch.Tensor]
    ) -> None:
        self._features = features
        self._device = device
        self._prepare = prepare
        room = HELD_ON_CPU
        if device.type == "cuda":
            torch.cuda.empty_cache()  # or what earlier chunks took would not count as free
            room = torch.cuda.mem_get_info(device)[0] // 2
        self._rows_to_hold = room // features[0].nbytes
        self._held: dict[int, torch.Tensor] = {}

    def __iter__(self) -> Iterator[tuple[slice, torch.Tensor]]:
        for start in range(0, len(self._features), CHUNK_ROWS):
            rows = slice(start, start + CHUNK_ROWS)
            if (chunk := self._held.get(start)) is None:
                chunk = self._prepare(torch.tensor(self._features[rows], device=self._device))
                if rows.stop <= self._rows_to_hold:
                    self._held[start] = chunk
            yield rows, chunk


def knn_choices(
    features: np.ndarray, labels: torch.Tensor, queries: np.ndarray, classes: int, neighbours: int = NEIGHBOURS
) -> torch.Tensor:
    """Return a class for each query. Its nearest `features` vote, with the weight exp(cosine / TEMPERATURE)."""
    known = Chunks(features, labels.device, F.normalize)
    choices = []
    for _, some in Chunks(queries, labels.device, F.normalize):
        cosines = some.new_empty(len(some), 0)
        voters = labels.new_empty(len(some), 0)
        for rows, chunk in known:
            nearest = (some @ chunk.T).topk(min(neighbours, len(chunk)))
            cosines = torch.cat([cosines, nearest.values], 1)
            voters = torch.cat([voters, labels[rows][nearest.indices]], 1)
            cosines, kept = cosines.topk(min(neighbours, cosines.shape[1]))
            voters = voters.gather(1, kept)
        votes = some.new_zeros(len(some), classes)
        for voter, weight in zip(voters.split(1, 1), (cosines / TEMPERATURE).exp().split(1, 1), strict=True):
            votes.scatter_add_(1, voter, weight)  # one at a time, since a GPU would add them in any order
        choices.append(votes.argmax(1))
    return torch.cat(choices)


class LinearProbe(NamedTuple):
    weight: torch.Tensor  # classes x features
    bias: torch.Tensor
    c: float  # as scikit-learn's LogisticRegression means it


def fit_linear(features: np.ndarray, labels: torch.Tensor, classes: int, is_held_out: torch.Tensor) -> LinearProbe:
    """Fit on all rows, with the regularisation that did best on the held-out ones while they were left out."""
    regression = Regression(features, labels, classes)
    start = regression.zeros()
    c = USUAL_C / regression.variance
    if is_held_out.any():
        c, start = _search(regression, is_held_out)
    else:
        log.warning("No class has a training image to spare, so the regularisation is not tuned.")
    fitted = regression.fit(c, torch.ones_like(is_held_out), start, FINAL_TOLERANCE)
    weight = fitted[:, :-1]
    return LinearProbe(weight.float(), (fitted[:, -1] - weight @ regression.mean.double()).float(), c)


def _search(regression: "Regression", is_held_out: torch.Tensor) -> tuple[float, torch.Tensor]:
    """Return the best C and its fit. Each fit starts from the one before. Accuracy would be a noisier guide."""
    fitted = regression.zeros()
    lowest = math.inf
    best = C_VALUES[0] / regression.variance, fitted
    for relative in C_VALUES:
        c = relative / regression.variance
        fitted = regression.fit(c, ~is_held_out, fitted, SEARCH_TOLERANCE)
        loss = regression.loss(fitted, is_held_out)[0].item()
        if loss > CLEARLY_WORSE * lowest:
            break
        if loss < lowest:
            lowest = loss
            best = c, fitted
    return best


class Regression:
    """Minimises the summed cross-entropy plus |weights|² / 2C. A fit has a row for each class: weights, then bias.

    The features are centred, and L-BFGS takes its steps along their principal axes, scaled by the curvature. Neither
    moves the minimum, and together they reach it in fewer passes.
    """

    def __init__(self, features: np.ndarray, labels: torch.Tensor, classes: int) -> None:
        self._labels = labels
        self._classes = classes
        self.mean = torch.tensor(features.mean(0, np.float64), dtype=torch.float32, device=labels.device)
        self._chunks = Chunks(features, labels.device, lambda chunk: chunk - self.mean)
        self._axes = None
        if len(self.mean) <= MAX_WHITENED_WIDTH:
            variances, axes = torch.linalg.eigh(self._average(lambda chunk: chunk.T @ chunk).cpu())
            self._variances = variances.clamp(min=0).to(labels.device)
            self._axes = torch.block_diag(axes, axes.new_ones(1, 1)).to(labels.device)
        else:
            self._variances = self._average(lambda chunk: chunk.square().sum(0))
        self.variance = self._variances.sum().item() or 1.0

    def _average(self, summed: Callable[[torch.Tensor], torch.Tensor]) -> torch.Tensor:
        return reduce(torch.add, (summed(chunk).double() for _, chunk in self._chunks)) / len(self._labels)

    def zeros(self) -> torch.Tensor:
        return self.mean.new_zeros(self._classes, len(self.mean) + 1, dtype=torch.float64)

    def loss(self, fit: torch.Tensor, counts: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """Return the cross-entropy summed over the rows where `counts` is true, and its gradient."""
        weight = fit[:, :-1].float()
        bias = fit[:, -1].float()
        total = fit.new_zeros(())
        gradient = torch.zeros_like(fit)
        for rows, chunk in self._chunks:
            labels = self._labels[rows, None]
            logs = F.linear(chunk, weight, bias).log_softmax(1, torch.float64)
            total -= (logs.gather(1, labels) * counts[rows, None]).sum()
            errors = logs.exp_().scatter_add_(1, labels, fit.new_full(labels.shape, -1)).mul_(counts[rows, None])
            gradient[:, :-1] += errors.float().T @ chunk
            gradient[:, -1] += errors.sum(0)
        return total, gradient

    def fit(self, c: float, counts: torch.Tensor, start: torch.Tensor, tolerance: float) -> torch.Tensor:
        """Return the minimum for the rows where `counts` is true."""
        penalties = F.pad(start.new_full(self.mean.shape, 1 / c), (0, 1))  # the bias has none

        def objective(fit: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
            loss, gradient = self.loss(fit, counts)
            return loss + (penalties * fit.square()).sum() / 2, gradient + penalties * fit

        # The objective is measured in units of its first value, which makes the tolerance a share.
        unit = objective(start)[0].clamp(min=1e-12)
        curvatures = F.pad(self._variances, (0, 1), value=1) / (4 * self._classes) + penalties / unit  # roughly
        scales = curvatures.rsqrt()
        moves = torch.zeros_like(start)

        def moved() -> torch.Tensor:
            return start + (moves * scales if self._axes is None else moves * scales @ self._axes.T)

        def evaluate() -> float:
            value, gradient = objective(moved())
            moves.grad = (gradient if self._axes is None else gradient @ self._axes) * scales / unit
            return (value / unit).item()

        optimizer = torch.optim.LBFGS(
            [moves],
            max_iter=MAX_PASSES,
            max_eval=MAX_PASSES,
            tolerance_grad=0,
            tolerance_change=tolerance,
            history_size=10,
            line_search_fn="strong_wolfe",
        )
        optimizer.step(evaluate)
        if optimizer.state[moves]["func_evals"] >= MAX_PASSES:
            log.warning("The fit with C = %.3g had not converged after %d passes.", c, MAX_PASSES)
        return moved()
