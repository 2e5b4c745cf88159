"""Running the network over a stream of inputs, and giving each picture's outputs in the pictures' order."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np
import torch
from torch import nn

from fastimagenet.errors import UserError
from fastimagenet.evaluation.prediction.feeds import Input
from fastimagenet.models.fine_tuning import head_names
from fastimagenet.models.outputs import logits_of

_NO_FEATURES = "Leave out --features, or end the network with an nn.Linear that takes one vector a picture."


class Output(NamedTuple):
    problem: str | None  # if there is one, the rest means nothing
    best: list[int]
    probabilities: list[float]
    arrays: dict[str, np.ndarray]  # the logits and the features, where they are wanted


class Forward:
    def __init__(
        self,
        network: nn.Module,
        classes: int,
        top: int,
        flip_average: bool,
        arrays: Iterable[str],
        *,
        is_binary: bool = False,
        is_multi_label: bool = False,
    ) -> None:
        """A network of no `classes` is a backbone, whose outputs are its features."""
        self._network, self._classes, self._top, self._flip_average = network.eval(), classes, top, flip_average
        self._is_multi_label = is_multi_label
        self._arrays, self._head_inputs = list(arrays), list[torch.Tensor]()
        if "features" in self._arrays and classes:
            if not (head := head_names(network, 1 if is_binary else classes)):
                raise UserError(f"The network has no layer with {classes} outputs to be its head. {_NO_FEATURES}")
            name = head[0].rpartition(".")[0].partition(".parametrizations.")[0]
            network.get_submodule(name).register_forward_pre_hook(self._keep_head_input)

    def over(self, inputs: Iterable[Input]) -> Iterator[list[Output]]:
        """After each batch, yield the outputs that come next in order, which may be none."""
        waiting: dict[int, Output] = {}
        given = 0
        for outputs in self._by_batch(inputs):
            waiting.update(outputs)
            ready = []
            while given in waiting:
                ready.append(waiting.pop(given))
                given += 1
            yield ready

    def _by_batch(self, inputs: Iterable[Input]) -> Iterator[dict[int, Output]]:
        previous = None
        for samples, images, problems in inputs:
            results = {name: each.to("cpu", non_blocking=True) for name, each in self._compute(images).items()}
            if images.is_cpu:
                yield self._outputs(samples, problems, results, None)
                continue
            # A GPU works on this batch while the host deals with the one before.
            copied = torch.cuda.current_stream(images.device).record_event()
            if previous:
                yield self._outputs(*previous)
            previous = samples, problems, results, copied
        if previous:
            yield self._outputs(*previous)

    @torch.no_grad()
    def _compute(self, images: torch.Tensor) -> dict[str, torch.Tensor]:
        self._head_inputs.clear()
        logits = logits_of(self._network(images)).float()
        if self._flip_average:
            logits = (logits + logits_of(self._network(images.flip(3))).float()) / 2
        if not self._classes:
            features = logits.mean((2, 3)) if logits.ndim == 4 else logits
            none = features[:, :0]
            return {
                "best": none,
                "probabilities": none,
                "finite": features.isfinite().flatten(1).all(1),
                "features": features,
            }
        if logits.shape != (len(images), self._classes):
            raise UserError(
                f"The network returned scores of shape {list(logits.shape)} for {len(images)} pictures, and its "
                f"weights have {self._classes} classes. Return one score for each picture and class."
            )
        # Of five at least, so that a tie goes as it does in validation.
        best = logits.topk(min(max(self._top, 5), self._classes)).indices[:, : self._top].contiguous()
        probabilities = logits.sigmoid() if self._is_multi_label else logits.softmax(1)
        results = {"best": best, "probabilities": probabilities.gather(1, best), "finite": logits.isfinite().all(1)}
        if "logits" in self._arrays:
            results["logits"] = logits
        if "features" in self._arrays:
            if not self._head_inputs or any(each.shape[:-1] != (len(images),) for each in self._head_inputs):
                raise UserError(f"The network does not call its head with one vector for each picture. {_NO_FEATURES}")
            # The head runs again for the mirror image, and in a spiking network for each time step.
            results["features"] = torch.stack(self._head_inputs).mean(0)
        return results

    def _keep_head_input(self, head: nn.Module, arguments: tuple[torch.Tensor, ...]) -> None:
        for features in arguments[:1]:
            features = features.to(torch.float32, copy=True)
            self._head_inputs.append(features.mean((2, 3)) if isinstance(head, nn.Conv2d) else features)

    def _outputs(
        self,
        samples: np.ndarray,
        problems: dict[int, str],
        results: dict[str, torch.Tensor],
        copied: torch.cuda.Event | None,
    ) -> dict[int, Output]:
        if copied:
            copied.synchronize()
        arrays = {name: results[name].numpy().copy() for name in self._arrays}  # out of pinned memory
        rows = zip(
            samples.tolist(), *(results[name].tolist() for name in ("finite", "best", "probabilities")), strict=True
        )
        return {
            sample: Output(
                problems.get(sample, None if finite else "the network's outputs for it are NaN or infinite"),
                best,
                probabilities,
                {name: array[place] for name, array in arrays.items()},
            )
            for place, (sample, finite, best, probabilities) in enumerate(rows)
        }
