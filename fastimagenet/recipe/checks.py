"""Keys that are each valid, but do not go together or were probably not meant."""

import itertools
from collections import Counter
from collections.abc import Iterator, Sequence

from fastimagenet.errors import UserError, some_of
from fastimagenet.recipe.auto_augment import parse_auto_augment
from fastimagenet.recipe.keys import BUILT_IN_OPTIMIZERS, RecipeKeys
from fastimagenet.user_code import is_reference

# Ten times what AdamW and Muon are usually given, and below what SGD is.
_ADAPTIVE_RATE_LIMIT = 0.1
_LARGEST_STD = 10
_WITH_SECOND_MOMENT = ("adamw", "muon", "lamb", "schedule-free-adamw")
_WITHOUT_NESTEROV = ("adamw", "lamb", "schedule-free-adamw")
MOST_IDLE_SHARE = 0.25


def contradictions(recipe: RecipeKeys) -> Iterator[str]:
    """Yield each reason why the recipe cannot run."""
    if recipe.warmup_epochs >= recipe.epochs:
        yield f"warmup_epochs is {recipe.warmup_epochs:g}, and the run has {recipe.epochs} epochs. Make it fewer."
    if recipe.warmup_length + recipe.cooldown_epochs >= recipe.epochs and recipe.cooldown_epochs:
        yield f"The warm-up and cooldown_epochs leave none of the run's {recipe.epochs} epochs. Make them fewer."
    if recipe.decay_epochs and recipe.lr_shape == "step":
        yield 'decay_epochs is the length of a smooth decay. For lr_shape = "step", list the drops in lr_steps.'
    if recipe.decay_epochs and recipe.decay_begins < round(recipe.warmup_length, 6):
        yield f"The warm-up and decay_epochs do not fit in the run's {recipe.epochs} epochs. Make them fewer."
    if recipe.crop_ratio[0] > recipe.crop_ratio[1]:
        yield f"crop_ratio has the greater number first. Write {sorted(recipe.crop_ratio)}."
    if recipe.auto_augment:
        try:
            parse_auto_augment(recipe.auto_augment)
        except UserError as error:
            yield str(error)
    if recipe.auto_augment and recipe.randaugment:
        yield "auto_augment and randaugment each choose the operations on an image. Keep one, as with randaugment = 0."
    if isinstance(recipe.pretrained, str) and (word := recipe.pretrained.lower()) in ("true", "false"):
        yield f"pretrained is the text {recipe.pretrained!r}. Write {word} in lower case, without quotes."
    if recipe.lr_shape == "step" and not recipe.lr_steps:
        yield 'lr_shape = "step" needs the epochs at which the rate drops. Add them, as lr_steps = [30, 60].'
    if recipe.max_momentum and not 0 < recipe.momentum <= recipe.max_momentum:
        yield "max_momentum is the momentum at a rate of 0. Make momentum, at the peak rate, above 0 and no larger."
    if recipe.objective and recipe.teacher:
        yield "teacher is for the built-in objective. With an objective of your own, load the teacher there."
    if not any(recipe.class_weights):
        yield "class_weights has no weight above 0, so nothing would be learnt. Give each class a weight."
    if repeated := [name for name, count in Counter(recipe.classes).items() if count > 1]:
        yield f"classes lists {some_of(repeated)} more than once. Name each class once."
    if (recipe.mean is None) != (recipe.std is None):
        yield "mean and std go together. Give both."
    if recipe.resize_mode in ("squash", "pad") and any(phase.rect_val for phase in recipe.phases):
        yield f'resize_mode = "{recipe.resize_mode}" makes every picture a square. Set rect_val = false.'
    if recipe.optimizer_options and recipe.optimizer in BUILT_IN_OPTIMIZERS:
        yield (
            f'optimizer_options is for a "torch:", "timm:" or "module:function" optimizer. "{recipe.optimizer}" takes '
            "keys of the recipe itself, such as momentum and beta2."
        )
    for key in sorted(recipe.optimizer_options.keys() & {"lr", "weight_decay"}):
        yield f"optimizer_options cannot set {key}, which the recipe decides. Use the recipe's own {key}."
    if recipe.nesterov and (recipe.optimizer in _WITHOUT_NESTEROV or not recipe.momentum):
        yield "nesterov needs a momentum above 0, and an optimizer other than AdamW and LAMB. Set nesterov = false."
    if recipe.optimizer == "schedule-free-adamw":
        for key, off in (("ema", "0"), ("max_momentum", "0"), ("decoupled_decay", "false")):
            if getattr(recipe, key):
                yield f"schedule-free-adamw has its own average and no schedule, and takes no {key}. Set {key} = {off}."
        if not recipe.momentum:
            yield "schedule-free-adamw needs a momentum above 0. Set momentum = 0.9."


def scale_fault(mean: Sequence[float], std: Sequence[float]) -> str | None:
    """Say so if these are meant for pixels from 0 to 255."""
    if max(mean) <= 1 and max(std) <= _LARGEST_STD:
        return None
    meant = ([round(each / 255, 4) for each in values] for values in (mean, std))
    return "mean and std are for pixels from 0 to 1. Divide them by 255: mean = {}, std = {}.".format(*meant)


def likely_mistakes(recipe: RecipeKeys) -> Iterator[str]:
    """Yield a warning for each setting that can run, but was probably not meant."""
    for number, (before, phase) in enumerate(itertools.pairwise(recipe.phases), 2):
        if phase.lr == before.lr and phase.lr[0] != phase.lr[1]:
            yield f"Phase {number} repeats the ramp {list(phase.lr)} of the phase before it. Give it an lr of its own."
    for number, phase in enumerate(recipe.phases, 1):
        if phase.source != "full" and (size := max(phase.sizes())) > phase.source:
            yield f"Phase {number} enlarges every crop: its size {size} is above its source {phase.source}."
    shaped = recipe.phases[-1:] if recipe.decay_epochs else recipe.phases
    if (recipe.lr_shape != "constant" or recipe.decay_epochs) and any(each.lr[0] != each.lr[1] for each in shaped):
        yield "lr_shape multiplies the phases' own ramps. For the shape alone, give every phase the peak as its lr."
    if recipe.freeze and not recipe.pretrained and not is_reference(recipe.arch):
        yield "freeze keeps weights at their random start, since nothing is pretrained. Add pretrained = true."
    is_adaptive = any(word in recipe.optimizer.lower() for word in ("adam", "muon", "lamb"))
    if is_adaptive and recipe.peak_rate > _ADAPTIVE_RATE_LIMIT:
        yield f"lr reaches {recipe.peak_rate:g}, a rate for SGD. {recipe.optimizer} usually takes 0.001 to 0.01."
    if recipe.optimizer == "lamb" and not recipe.weight_decay:
        yield "lamb scales the step only of weights that decay, so it is Adam here. Give a weight_decay, such as 0.02."
    if recipe.optimizer == "schedule-free-adamw":
        if recipe.lr_shape != "constant":
            yield 'schedule-free-adamw is meant for a rate that does not decay. Set lr_shape = "constant".'
        if recipe.decay_epochs:
            yield "schedule-free-adamw is meant for a rate that does not decay. Set decay_epochs = 0."
        if recipe.phases[-1].lr[1] < recipe.peak_rate:
            yield "schedule-free-adamw is meant for a rate that does not decay. Give every phase the peak as its lr."
        if not recipe.warmup_length and recipe.phases[0].lr[0] >= recipe.peak_rate:
            yield "schedule-free-adamw usually needs a warm-up. Add warmup_epochs."
    if recipe.sampling == recipe.class_weights == "balanced":
        yield 'sampling and class_weights are both "balanced", which favours the rare classes twice. Keep one of them.'
    if late := [epoch for epoch in recipe.lr_steps if epoch >= recipe.epochs]:
        yield f"lr_steps has epoch {late[0]:g}, and the run ends at {recipe.epochs}."
    if recipe.mix_off_epoch >= recipe.epochs:
        yield f"mix_off_epoch is {recipe.mix_off_epoch}, and the run ends at {recipe.epochs}."
    idle = recipe.idle_epochs
    if idle > MOST_IDLE_SHARE * recipe.epochs:
        yield (
            f'With lr_at = "{recipe.lr_at}", {min(idle / recipe.epochs, 1):.0%} of this short run stays at the rate at '
            'which the warm-up starts. Set lr_at = "step-end".'
        )
    elif idle and recipe.warmup_length < 1:
        yield (
            f'With lr_at = "{recipe.lr_at}" the rate moves once an epoch, so a warm-up of {recipe.warmup_length:.2g} '
            'epochs is one jump to the full rate. Set lr_at = "step-end".'
        )
    yield from _without_effect(recipe)


def _without_effect(recipe: RecipeKeys) -> Iterator[str]:
    decays = recipe.lr_shape not in ("constant", "step") or recipe.decay_epochs
    needs = {
        **dict.fromkeys(("lr_floor", "cooldown_epochs"), ("an lr_shape that decays", decays)),
        **dict.fromkeys(("warmup_start", "warmup_mode"), ("warmup_epochs", recipe.warmup_length)),
        "lr_at": ("an lr_shape or warmup_epochs", recipe.lr_shape != "constant" or recipe.warmup_epochs),
        **dict.fromkeys(("ema_every", "ema_warmup"), ("ema", recipe.ema)),
        "lr_power": ('lr_shape = "polynomial"', recipe.lr_shape == "polynomial"),
        "lr_steps": ('lr_shape = "step"', recipe.lr_shape == "step"),
        "lr_step_factor": ('lr_shape = "step"', recipe.lr_shape == "step"),
        **dict.fromkeys(
            ("momentum", "max_momentum", "nesterov"),
            ("a built-in optimizer. Others take optimizer_options", recipe.optimizer in BUILT_IN_OPTIMIZERS),
        ),
        **dict.fromkeys(
            ("beta2", "eps"),
            ('optimizer = "adamw", "muon", "lamb" or "schedule-free-adamw"', recipe.optimizer in _WITH_SECOND_MOMENT),
        ),
        **dict.fromkeys(("no_bn_wd", "no_bias_wd"), ("leaving out no_decay, which overrules it", not recipe.no_decay)),
        "drop_path_ramp": ("drop_path", recipe.drop_path),
        "sync_bn": ("several ranks", recipe.ranks > 1),
        "lars_trust": ('optimizer = "lars"', recipe.optimizer == "lars"),
        "teacher_arch": ("a teacher", recipe.teacher),
        "teacher_resize": ("a teacher", recipe.teacher),
        "distill_weight": ("a teacher", recipe.teacher),
        "distill_temperature": ("a teacher", recipe.teacher),
        **dict.fromkeys(("loss", "label_smoothing", "class_weights"), ("the built-in objective", not recipe.objective)),
        **dict.fromkeys(
            ("bce_reduction", "bce_threshold"),
            ('the built-in objective with loss = "bce"', recipe.loss == "bce" and not recipe.objective),
        ),
        "bce_bias": ('loss = "bce"', recipe.loss == "bce"),
        "objective_options": ("an objective of your own", recipe.objective),
        "augment_pixels": ("an augment of your own", recipe.augment),
        **dict.fromkeys(("erasing_mode", "erasing_count"), ("random_erasing", recipe.random_erasing)),
        **dict.fromkeys(("mix_prob", "mix_off_epoch"), ("mixup or cutmix", recipe.mixup or recipe.cutmix)),
        "mix_switch": ("both mixup and cutmix", recipe.mixup and recipe.cutmix),
        "randaugment_ops": ("a randaugment magnitude", recipe.randaugment),
    }
    changed = recipe.model_dump(exclude_defaults=True)
    for key, (need, met) in needs.items():
        if key in changed and not met:
            yield f"{key} has no effect without {need}."
