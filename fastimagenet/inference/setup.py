"""Getting trained weights ready to run, and bringing them a store's images."""

import copy
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Self

import torch
from pydantic import ValidationError
from torch import nn

from fastimagenet.data.loader.plans import Plan
from fastimagenet.data.loader.prefetch import Prefetcher, make_renderer
from fastimagenet.data.loader.renderer import PhaseGroup
from fastimagenet.data.loader.stored import StoredImages
from fastimagenet.data.loader.transfer import IMAGENET_MEAN, IMAGENET_STD
from fastimagenet.data.store.format import Size, parse_size
from fastimagenet.data.store.reader import Store
from fastimagenet.errors import UserError
from fastimagenet.inference.options import InferenceOptions
from fastimagenet.inference.validation import logits_for
from fastimagenet.models.failures import explained
from fastimagenet.models.fine_tuning import head_layer
from fastimagenet.models.layers import DTYPES, cast_network
from fastimagenet.models.matching import require_same_appearance
from fastimagenet.models.preprocessing import Parts, Preprocessing, checked_parts
from fastimagenet.models.trained import as_classifier, load_trained
from fastimagenet.recipe.checks import scale_fault
from fastimagenet.runs.locate import staged
from fastimagenet.utils.console import CountingProgress

_FOR_FEATURES = "For its features, end the network with an nn.Linear that takes one vector a picture."


class InferenceSetup:
    """A trained network on its device, and how it is fed: as the options say, or else as its run validated."""

    def __init__(
        self, weights: str | Path, options: InferenceOptions, device: torch.device, *, for_features: bool = False
    ) -> None:
        """With `for_features` the weights need no head."""
        rect = False if options.makes_squares else options.rect
        given = _given_preprocessing(options)
        trained = load_trained(weights, options.arch, options.size, rect, given, for_features=for_features)
        if trained.outputs or not for_features:
            trained = as_classifier(trained, weights)
        ours = trained.description
        self.trained = trained
        self.preprocessing = trained.preprocessing
        self.rect = bool(ours and ours.rect_val) if rect is None else rect
        self.flip_average = bool(ours and ours.flip_average) if options.flip_average is None else options.flip_average
        self.batch = options.batch
        self.workers = options.workers
        self.device = device
        dtype = DTYPES[options.precision]
        self.network = cast_network(trained.network, device, dtype).eval()
        self.normalisation = trained.preprocessing.normalisation(dtype)
        self._given_source = options.source
        self._own_source = parse_size(str(ours.val_source)) if ours and ours.size == trained.size else "full"

    def cast(self, dtype: torch.dtype) -> Self:
        """Return a set-up with a copy of the network in `dtype`."""
        other = copy.copy(self)
        other.network = cast_network(copy.deepcopy(self.network), self.device, dtype)
        other.normalisation = self.preprocessing.normalisation(dtype)
        return other

    @property
    def source(self) -> Size:
        """The size to which a picture is shrunk before it is cropped, as prep would have stored it."""
        return self._given_source or self._own_source

    def stage(self, address: str, store: Store, split: str) -> tuple[Store, Size]:
        """Return the store with the images of `split` on this machine, and the stored size to crop them from."""
        require_same_appearance(self.trained.description, store, split)
        stored = store.split(split).sizes
        source = store.size_at_least(split, self.source if self._given_source or self.source in stored else stored[-1])
        return staged(address, store, {split: [source]}), source

    @contextmanager
    def prefetching(
        self,
        images: StoredImages,
        plans: Iterable[Plan],
        first_error: Callable[[str | None], str | None] = lambda own: own,
    ) -> Iterator[Prefetcher]:
        with Prefetcher(make_renderer("auto", self.device, self.workers, [images]), self.normalisation) as prefetcher:
            prefetcher.prepare([PhaseGroup([images])], None, first_error)
            prefetcher.follow(plans)
            yield prefetcher

    @contextmanager
    def running(self, verb: str, images: int, *, visible: bool = True) -> Iterator[CountingProgress]:
        """Show the progress through so many `images`, and give a failure of the network its remedy."""
        doing = f"Running the network at {self.trained.size} pixels"
        with (
            CountingProgress(verb, images, visible=visible) as progress,
            explained(doing, "Lower --batch.", "Change --size, or add --no-rect."),
        ):
            yield progress

    def in_words(self) -> str:
        shape = "rectangular" if self.rect else "centre"
        flips = ", flip-averaged" if self.flip_average else ""
        return f"{shape} crops of {self.trained.size} pixels{flips} ({self.preprocessing.in_words()})"


class FeatureReader:
    """Runs a set-up's network, and gives the input of its head. A backbone's outputs are its features."""

    def __init__(self, setup: InferenceSetup) -> None:
        self._setup = setup
        self._head_inputs = list[torch.Tensor]()
        self._head = None
        if classes := setup.trained.outputs:
            self._head = head_layer(setup.network, 1 if setup.trained.is_binary else classes)
            if self._head is None:
                raise UserError(f"The network has no layer with {classes} outputs to be its head. {_FOR_FEATURES}")

    @torch.no_grad()
    def read(self, images: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """Return the network's outputs and the features, in fp32."""
        self._head_inputs.clear()
        with nullcontext() if self._head is None else self._head.register_forward_pre_hook(self._keep_head_input):
            outputs = logits_for(self._setup.network, images, self._setup.flip_average)
        if not self._setup.trained.outputs:
            self._head_inputs.append(outputs.mean((2, 3)) if outputs.ndim == 4 else outputs)
        if not self._head_inputs or any(each.shape[:-1] != (len(images),) for each in self._head_inputs):
            raise UserError(f"The network does not call its head with one vector for each picture. {_FOR_FEATURES}")
        # The head runs again for the mirror image, and in a spiking network for each time step.
        return outputs, torch.stack(self._head_inputs).mean(0)

    def _keep_head_input(self, head: nn.Module, arguments: tuple[torch.Tensor, ...]) -> None:
        for features in arguments[:1]:
            features = features.to(torch.float32, copy=True)
            self._head_inputs.append(features.mean((2, 3)) if isinstance(head, nn.Conv2d) else features)


def _given_preprocessing(options: InferenceOptions) -> Parts:
    """Return the parts of the preprocessing that the user set, or say what is wrong with them."""
    mean = options.mean
    std = options.std
    bad_normalisation = UserError(
        f"mean and std cannot be {mean} and {std}. Give both, each as three numbers for pixels from 0 to 1, with "
        "std above 0: --mean 0.5 0.5 0.5 --std 0.5 0.5 0.5."
    )
    try:
        parts = checked_parts({name: value for name, value in options if name in Preprocessing.model_fields})
    except ValidationError as error:
        fault = error.errors()[0]
        if (name := str(fault["loc"][0])) in ("mean", "std"):
            raise bad_normalisation from None
        raise UserError(f"{name} cannot be {fault['input']!r}: {fault['msg'].lower()}.") from None
    if (mean is None) != (std is None) or min(parts.get("mean", [0])) < 0:
        raise bad_normalisation
    if wrong_scale := scale_fault(parts.get("mean", IMAGENET_MEAN), parts.get("std", IMAGENET_STD)):
        raise UserError(wrong_scale)
    return parts
