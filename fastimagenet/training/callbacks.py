"""Callbacks: code that is told of a run's progress, what it can see of the run, and what it may change."""

import copy
import json
import logging
import pickle
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import nn

from fastimagenet.errors import UserError, did_you_mean, some_of
from fastimagenet.inference.validation import AnyScore
from fastimagenet.models.layers import batch_norms, hooks_of
from fastimagenet.models.weight_files import state_as_tensor, state_from_tensor
from fastimagenet.recipe import Recipe
from fastimagenet.runs.metrics import AnyRow, Target
from fastimagenet.runs.run_folder import RunFolder
from fastimagenet.training.step.graphs import PythonValues
from fastimagenet.training.step.paths import StepPath
from fastimagenet.training.step.step import Step
from fastimagenet.user_code import load, note_files_of, require_signature

STATE_PREFIX = "callbacks."
# Between a validation and the saving of the weights that it scored.
HOOKS_BEFORE_SAVING = ("on_validation", "on_epoch")

Metrics = dict[str, Any]  # one line of metrics.jsonl

log = logging.getLogger(__name__)


@dataclass
class Run:
    """A run in progress, as callbacks see it.

    Attributes:
        id: A name for the run that is the same on every rank and after every resume.
        out: The run folder, as you gave it.
        folder: The local run folder on the ranks that write it, and None on the others.
        recipe, seed: What the run trains with.
        classes: The classes' names, in the order of their labels.
        network: The network, in the recipe's precision and without DDP's wrapper.
        device, rank, world_size: This process's device and rank, and the number of processes.
        epoch: The current epoch, counted from 0.
        step, total_steps: How many steps the whole run has taken, and how many it has.
        history: The `epoch`, `hours`, `top1` and `top5` of each validation so far. A multi-label run has `mean_ap` and
            `f1` in place of the last two.
        best: The validation whose weights are in `best.safetensors`.
        stopping: Whether the run has been asked to finish early.
    """

    id: str
    out: str
    folder: Path | None
    recipe: Recipe
    seed: int
    classes: list[str]
    network: nn.Module
    device: torch.device
    rank: int
    world_size: int
    epoch: int
    step: int
    total_steps: int
    history: list[AnyRow]
    best: AnyRow | None
    stopping: bool = False

    @property
    def is_main(self) -> bool:
        """Whether this is the first rank, which should be the only one to print or upload."""
        return self.rank == 0

    def stop(self) -> None:
        """Finish the run early: after this epoch if it is validated, or else after the next one that is."""
        self.stopping = True


class Callback:
    """Subclass this and override the methods that you need. Each is called on every rank.

    A callback may change the network's weights in place, in `on_start`, `on_epoch_start` and `on_step`.
    """

    def on_start(self, run: Run) -> None:
        """Called before the first step, and again at each resume, after `load_state_dict`."""

    def on_epoch_start(self, run: Run) -> None:
        """Called before an epoch's first step. A run that resumes within the epoch does not call it again."""

    def on_step(self, run: Run) -> None:
        """Called after each step has been queued. Reading a tensor's value here makes the host wait for the GPU."""

    def on_log(self, run: Run, metrics: Metrics) -> None:
        """Called every `log_every` steps. Numbers that you add to `metrics` are logged too."""

    def on_validation(self, run: Run, score: AnyScore) -> None:
        """Called after each validation, with a `Score`, or a `MultiLabelScore` if the store is multi-label."""

    def on_epoch(self, run: Run, metrics: Metrics) -> None:
        """Called at the end of each epoch, before its checkpoint. Numbers that you add to `metrics` are logged too."""

    def on_end(self, run: Run) -> None:
        """Called when the run has finished and its weights are saved."""

    def on_error(self, run: Run, error: BaseException) -> None:
        """Called in place of `on_end` when the run fails or is interrupted."""

    def state_dict(self) -> dict[str, Any]:
        """Return numbers, text and tensors, in lists and dicts. Each checkpoint keeps those of rank 0."""
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Take back what `state_dict` returned on rank 0, when the run resumes."""


HOOKS = [name for name in vars(Callback) if name.startswith("on_")]


class EarlyStopping(Callback):
    """Ends a run at the recipe's `stop_at`, or when its `patience` runs out."""

    def on_start(self, run: Run) -> None:
        if run.history:  # a checkpoint may have reached the target and not say so, as another run's does
            self._stop_at_target(run)

    def on_validation(self, run: Run, score: AnyScore) -> None:
        self._stop_at_target(run)
        best = run.best
        patience = run.recipe.patience
        if best and patience and sum(row.epoch > best.epoch for row in run.history) >= patience:
            log.info("Stopping: %s has not improved since epoch %d.", best.measures.main.name, best.epoch)
            run.stop()

    def _stop_at_target(self, run: Run) -> None:
        if run.recipe.stop_at:
            target = Target.parse(run.recipe.stop_at)
            row = run.history[-1]
            if getattr(row, target.metric) >= target.percent:
                label = ", flip-averaged" * run.recipe.flip_average
                log.info("Stopping: epoch %d reached %s%s.", row.epoch, target, label)
                run.stop()


def check_callbacks(callbacks: Sequence[Callback] | Callback) -> list[Callback]:
    """Refuse what is not a callback, and warn of a method that is named like a hook but will never be called."""
    listed = list(callbacks) if isinstance(callbacks, Sequence) else [callbacks]
    for callback in listed:
        if not isinstance(callback, Callback):
            raise UserError(f"{callback!r} is not a callback. Give an instance of a subclass of fastimagenet.Callback.")
        if _overrides(callback, "state_dict") != _overrides(callback, "load_state_dict"):
            raise UserError(
                f"{type(callback).__name__} has only one of state_dict and load_state_dict, so a resumed run would "
                "lose its state. Define both."
            )
        note_files_of(callback)
        for name in (name for name in dir(type(callback)) if name.startswith("on_") and name not in HOOKS):
            advice = did_you_mean(name, HOOKS) or f" The hooks are {', '.join(HOOKS)}."
            log.warning("%s.%s is not a hook, so the run will not call it.%s", type(callback).__name__, name, advice)
    return listed


class CallbackList:
    """Each hook goes to the `first` callbacks, then to the recipe's and the `given` ones, and then to the `last`.

    The first and last are the product's own. All ranks make this together.
    """

    def __init__(
        self,
        run: Run,
        step: Step,
        folder: RunFolder | None,
        first: Sequence[Callback],
        given: Sequence[Callback],
        last: Sequence[Callback],
    ) -> None:
        self._run = run
        self._folder = folder
        self._step = step
        self._first = first
        self._last = last
        self._callbacks = [*check_callbacks([_build(each) for each in run.recipe.callbacks]), *given]
        # Ranks may have different callbacks, but must all take part in the checks that follow a hook.
        overridden = {hook for hook in HOOKS for callback in self._callbacks if _overrides(callback, hook)}
        self._used_hooks = set().union(*step.world.from_each(lambda: overridden))
        seen = Counter[str]()
        self._by_name = {}
        for callback in self._callbacks:
            seen[kind := type(callback).__name__] += 1
            self._by_name[f"{STATE_PREFIX}{kind}.{seen[kind]}"] = callback

    def start(self, checkpoint: Mapping[str, torch.Tensor]) -> None:
        saved = {name: tensor for name, tensor in checkpoint.items() if name.startswith(STATE_PREFIX)}
        if missing := [name.split(".")[1] for name in saved if name not in self._by_name]:
            log.warning("The checkpoint has the state of %s, which is no longer a callback.", some_of(missing))
        for name in saved.keys() & self._by_name.keys():
            self._by_name[name].load_state_dict(state_from_tensor(saved[name], self._run.device))
        self.call("on_start")
        self.state()  # a state that cannot be saved fails now, and not after an epoch

    def call(self, hook: str, *arguments: Any) -> None:
        self._call_first(hook, *arguments)
        try:
            self._call_users(hook, *arguments)
        finally:  # a tracker has to be closed even if a callback fails at the end
            self._call_each(self._last, hook, *arguments)

    def call_with_metrics(self, hook: str, metrics: Metrics) -> None:
        """The user's callbacks get a copy, so that they can add to the run's figures but not change them."""
        self._call_first(hook, metrics)
        self._call_users(hook, edited := copy.deepcopy(metrics))
        metrics |= {str(name): _as_json(name, value) for name, value in edited.items() if name not in metrics}
        self._call_each(self._last, hook, metrics)

    def state(self) -> dict[str, torch.Tensor]:
        """Return each callback's `state_dict` as a tensor of bytes, for a checkpoint."""
        states = {name: callback.state_dict() for name, callback in self._by_name.items()}
        return {name: _as_bytes(state, self._by_name[name]) for name, state in states.items() if state}

    def _call_each(self, callbacks: Sequence[Callback], hook: str, *arguments: Any) -> None:
        for callback in callbacks:
            getattr(callback, hook)(self._run, *arguments)

    def _call_first(self, hook: str, *arguments: Any) -> None:
        if self._folder and hook not in ("on_step", "on_error"):  # the user may have renamed it
            self._run.folder = self._folder.root
        self._call_each(self._first, hook, *arguments)

    def _call_users(self, hook: str, *arguments: Any) -> None:
        if hook in self._used_hooks:
            with nullcontext() if hook in ("on_end", "on_error") else _following_changes(self._step, hook):
                self._call_each(self._callbacks, hook, *arguments)


def _overrides(callback: Callback, method: str) -> bool:
    return method in vars(callback) or getattr(type(callback), method) is not getattr(Callback, method)


def _build(reference: str) -> Any:
    make = load("callbacks", reference)
    if isinstance(make, Callback):
        return make
    require_signature("callbacks", reference, make)
    return make()


def _as_json(name: str, value: Any) -> Any:
    try:
        plain = value.tolist() if hasattr(value, "tolist") else value
        return json.loads(json.dumps(plain), parse_constant=lambda _: None)  # NaN is not JSON
    except TypeError:
        raise UserError(f"A callback set the metric {name!r} to {value!r}. Make it a number or text.") from None


def _as_bytes(state: dict[str, Any], callback: Callback) -> torch.Tensor:
    try:
        saved = state_as_tensor(state)
        state_from_tensor(saved, torch.device("cpu"))  # fail now, and not when the run has to resume
    except (pickle.PickleError, TypeError, AttributeError):
        raise UserError(
            f"{type(callback).__name__}.state_dict() holds something that a checkpoint cannot. Return only Python "
            "numbers, text and tensors, in lists and dicts. NumPy's numbers need float() or int()."
        ) from None
    return saved


@contextmanager
def _following_changes(step: Step, hook: str) -> Iterator[None]:
    """The user's callbacks are called for `hook` within this, on all ranks together."""
    modes = {module: module.training for module in step.network.modules()}
    tensors = _identify_tensors(step.network)
    is_fast = step.path.captured or step.path.kernels != "torch"
    settings = _layer_settings(step.network) if is_fast else {}
    values = PythonValues(step.network, step.objective) if step.path.captured else None
    validated = step.published_state() if hook in HOOKS_BEFORE_SAVING else {}
    validated = {name: tensor.clone() for name, tensor in validated.items()}
    yield
    if replaced := sorted({name for name, *_ in tensors ^ _identify_tensors(step.network)}):
        raise UserError(
            f"A callback's {hook} replaced, added, removed, froze or unfroze {some_of(replaced, 3)}, and the optimizer "
            "cannot follow that. Change values in place, as with weight.data.mul_(mask). To train other layers, start "
            "a new run with this one's weights as pretrained."
        )
    if not step.network.training:  # a forgotten eval() would switch off dropout and BatchNorm's updates
        for module, training in modes.items():
            module.training = training
    step.weights.adopt_network_changes()
    if validated:
        _require_unchanged(validated, step.published_state(), hook)
    if is_fast and (changed := step.world.first_error(some_of(_changes(step.network, settings, values), 3))):
        step.use(StepPath(compiled=step.path.compiled))
        log.warning(
            "Going on without the fast path, because a callback changed %s, which it would not follow. To keep CUDA "
            "graphs, hold a value that changes in a tensor on the device, and change it in place.",
            changed,
        )


def _changes(network: nn.Module, settings: dict[str, tuple], values: PythonValues | None) -> list[str]:
    """A graph repeats Python's values, and neither it nor our kernels would see a layer's new mode or hooks."""
    layers = [f"the layer {name!r}" for name, now in _layer_settings(network).items() if now != settings.get(name)]
    return layers or (values.changed() if values else [])


def _layer_settings(network: nn.Module) -> dict[str, tuple]:
    return {
        name: (layer, layer.training, vars(layer).get("forward"), *hooks_of(layer))
        for name, layer in network.named_modules()
    }


def _identify_tensors(network: nn.Module) -> set[tuple[str, int, bool]]:
    """The step holds on to the memory of parameters and BatchNorm's statistics. Other buffers it knows only by name."""
    statistics = {each for norm in batch_norms(network) for each in norm.buffers(recurse=False)}
    return {(name, each.data_ptr(), each.requires_grad) for name, each in network.named_parameters()} | {
        (name, each.data_ptr() if each in statistics else 0, False) for name, each in network.named_buffers()
    }


def _require_unchanged(validated: dict[str, torch.Tensor], now: dict[str, torch.Tensor], hook: str) -> None:
    def is_same(old: torch.Tensor, new: torch.Tensor) -> bool:
        return old.shape == new.shape and torch.allclose(old, new.to(old), rtol=0, atol=0, equal_nan=True)

    if changed := [name for name in validated if not is_same(validated[name], now[name])]:
        raise UserError(
            f"A callback's {hook} changed {some_of(changed, 3)}, so the saved weights would not have the reported "
            "accuracy. Change weights in on_epoch_start or on_step, and call eval() before you run the network."
        )
