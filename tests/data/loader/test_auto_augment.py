"""The policies of `auto_augment` against their sources: the same pixels for the same draws, and the same draws."""

import os
import random
import sys
from unittest import mock

import numpy as np
import pytest
import torch
from data.loader.test_jitter_and_erasing import assert_same_distribution, kinds_of
from data.loader.test_randaugment import nearly_flat, noise
from PIL import Image, ImageFilter, ImageOps
from support import run
from torchvision import transforms
from torchvision.transforms import autoaugment, functional

from fastimagenet import Loader
from fastimagenet.data.loader import policies
from fastimagenet.data.loader.augment import operate_for_gpu, operate_with_numba
from fastimagenet.data.loader.plans import TrainingPlanner
from fastimagenet.data.loader.policies import Draws, draw_operations, jitter_operations, operations_for
from fastimagenet.data.loader.sampling import draw_jitter
from fastimagenet.data.loader.stored import StoredImages
from fastimagenet.data.loader.transfer import transfer_to
from fastimagenet.data.pixels.operations import COLUMNS, Kind
from fastimagenet.data.store.reader import Store
from fastimagenet.errors import UserError
from fastimagenet.models.preprocessing import Preprocessing
from fastimagenet.recipe import Recipe
from fastimagenet.recipe.auto_augment import parse_auto_augment
from fastimagenet.training.data import training_planner

MEAN = (0.3, 0.5, 0.8)
SIZE = 70  # timm's longest shift is then a whole number and a half, which ties at the image's edge
KINDS = {
    "Identity": Kind.IDENTITY,
    "AutoContrast": Kind.AUTOCONTRAST,
    "Equalize": Kind.EQUALIZE,
    "Invert": Kind.SOLARIZE,
    "Posterize": Kind.POSTERIZE,
    "Solarize": Kind.SOLARIZE,
    "SolarizeAdd": Kind.SOLARIZE_ADD,
    "Color": Kind.SATURATION,
    "Contrast": Kind.CONTRAST,
    "Brightness": Kind.BRIGHTNESS,
    "Sharpness": Kind.SHARPNESS,
    "Rotate": policies.ROTATE,
    "ShearX": policies.SHEAR_X,
    "ShearY": policies.SHEAR_Y,
    "TranslateX": policies.TRANSLATE_X,
    "TranslateY": policies.TRANSLATE_Y,
}
POLICIES = [
    ("rand-m9-mstd0.5-inc1", "bicubic"),
    ("rand-m6-n3-mstd2-p0.8", "random"),
    ("rand-m20-mstd101-mmax15-inc1-n1-p1", "bilinear"),
    ("rand-m25-mmax30-p1", "bicubic"),
    ("rand", "random"),
    ("ta_wide", "bilinear"),
    ("ta_wide", "bicubic"),
]


def by_source(policy, interpolation, pictures, apply=True):
    """Run the source's own transform, and return its results and what it drew, as our operations."""
    for library in (random, np.random):
        library.seed(0)
    torch.manual_seed(0)
    drawn = []
    if policy == "ta_wide":
        transform = transforms.TrivialAugmentWide(interpolation=transforms.InterpolationMode(interpolation))
        fill = (0, 0, 0)

        def noted(picture, name, amount, *, own=autoaugment._apply_op, **options):
            ours = 1 + amount if name in ("Color", "Contrast", "Brightness", "Sharpness") else amount
            drawn.append((KINDS[name], -int(amount) if "Translate" in name else ours, interpolation == "bicubic"))
            return own(picture, name, amount, **options) if apply else picture

        patch = mock.patch.object(autoaugment, "_apply_op", noted)
    else:
        options = {"auto_augment": policy, "interpolation": interpolation, "mean": MEAN}
        create_transform = pytest.importorskip("timm.data").create_transform
        (transform,) = create_transform(SIZE, is_training=True, separate=True, **options)[1].transforms
        fill = transform.ops[0].kwargs["fillcolor"]

        def noting(operation):
            kind = KINDS[operation.name.removesuffix("Increasing").removesuffix("Rel")]

            def function(picture, *amounts, resample, own=operation.aug_fn, **options):
                resample = random.choice(resample) if isinstance(resample, tuple) else resample
                amount = sum(amounts) * (SIZE if "Rel" in operation.name else 1)
                amount = min(max(amount, 0), 8) if kind == Kind.POSTERIZE else amount
                drawn[-1] = (kind, amount, resample == Image.Resampling.BICUBIC)
                return own(picture, *amounts, resample=resample, **options) if apply else picture

            def noted(picture):
                drawn.append((Kind.IDENTITY, 0, False))
                return operation(picture)

            operation.aug_fn = function
            return noted

        patch = mock.patch.object(transform, "ops", np.array([noting(each) for each in transform.ops]))
    with patch:
        results = [transform(picture) for picture in pictures]
    kinds, amounts, bicubic = np.reshape(drawn, (len(pictures), -1, 3)).transpose(2, 0, 1)
    return results, operations_for(Draws(kinds, amounts), SIZE, bicubic == 1, bytes(fill))


def operated(device, pixels, operations, operate=None):
    if not operate:
        operate = operate_for_gpu(torch.device("cuda", 0)) if device == "cuda" else operate_with_numba
    return operate(torch.as_tensor(pixels).to(device, copy=True), operations, transfer_to(device)).cpu().numpy()


def assert_nearly_all_equal(ours, theirs, most=1):
    """An operation can magnify the grey level by which an earlier one differed, so `most` may be None."""
    errors = np.abs(ours.astype(int) - theirs)
    assert (errors > 0).mean() < 0.002
    assert (errors > 2).mean() < 0.0001 if most is None else errors.max() <= most


@pytest.fixture(scope="module")
def pictures(photographs):
    paths = sorted(photographs.rglob("*.*"))[::10]
    return [ImageOps.fit(Image.open(path).convert("RGB"), (SIZE, SIZE)) for path in paths] * 12


@pytest.fixture
def truncated_blends(monkeypatch):
    """Pillow rounds a blend from 13.1 on. `make test-oldest` runs these tests on one that truncates, as we do."""

    def blend(first, second, share):
        start, end = (np.asarray(each, np.float32) for each in (first, second))
        return Image.fromarray((start + np.float32(share) * (end - start)).clip(0, 255).astype(np.uint8))

    if Image.blend(Image.new("L", (1, 1), 0), Image.new("L", (1, 1), 1), 0.75).getpixel((0, 0)):
        monkeypatch.setattr(Image, "blend", blend)


@pytest.mark.usefixtures("truncated_blends")
@pytest.mark.parametrize(("policy", "interpolation"), POLICIES)
def test_photographs_become_what_the_source_makes_of_them(device, pictures, policy, interpolation):
    results, operations = by_source(policy, interpolation, pictures)
    ours = operated(device, np.stack(pictures), operations)
    assert_nearly_all_equal(ours, np.stack(results), 1 if operations.shape[1] == 1 else None)


@pytest.mark.usefixtures("truncated_blends")
@pytest.mark.parametrize("draw", [noise, nearly_flat])
@pytest.mark.parametrize("policy", ["rand-m9-mstd101-n1-p1", "rand-inc1-n1-p1"])
def test_every_operation_is_timms_on_hard_images(device, draw, policy):
    pixels = draw(150, SIZE, SIZE).numpy()
    results, operations = by_source(policy, "random", [Image.fromarray(each) for each in pixels])
    assert len(np.unique(operations[..., 0])) == 11
    assert_nearly_all_equal(operated(device, pixels, operations), np.stack(results))


def test_every_operation_is_within_a_level_of_the_installed_pillows(device):
    pixels = noise(150, SIZE, SIZE).numpy()
    results, operations = by_source("rand-m9-mstd101-n1-p1", "random", [Image.fromarray(each) for each in pixels])
    assert len(np.unique(operations[..., 0])) == 11
    assert np.abs(operated(device, pixels, operations).astype(int) - np.stack(results)).max() <= 1


def comparable(operations):
    """Leave out the numbers that the kernels do not read."""
    kinds = operations[..., :1]
    read = np.where(kinds >= Kind.BILINEAR, COLUMNS, 2 - (kinds == Kind.IDENTITY))
    return (operations * (np.arange(COLUMNS) < read)).round(4)


@pytest.mark.parametrize(("policy", "interpolation"), POLICIES[:-1])
def test_draws_are_distributed_as_the_sources(policy, interpolation):
    count = 9000 if policy == "ta_wide" else 5000
    theirs = comparable(by_source(policy, interpolation, [Image.new("RGB", (1, 1))] * count, apply=False)[1])
    ours = comparable(draw_operations(0, np.arange(50_000), policy, SIZE, interpolation, MEAN))
    assert ours.shape[1:] == theirs.shape[1:]
    assert_same_distribution(*(np.c_[each[..., 0], np.diff(each[..., 0])] for each in (ours, theirs)))
    for kind in np.unique(theirs[..., 0]):
        assert (ours[..., 0] == kind).mean() == pytest.approx((theirs[..., 0] == kind).mean(), rel=0.15)
        assert_same_distribution(*(each[each[..., 0] == kind] for each in (ours, theirs)))
    if "mstd" not in policy:  # then there are few operations, and both have drawn them all
        ours, theirs = (np.unique(each.reshape(-1, COLUMNS), axis=0) for each in (ours, theirs))
        np.testing.assert_allclose(ours, theirs, atol=2e-4)


def radius_of(box):
    """A variance is the sum of its passes' own."""
    _, _, near, far = box[:4] / 2**24
    return float(3 * 2 * (near + 4 * far)) ** 0.5


@pytest.mark.usefixtures("truncated_blends")
def test_three_augment_is_deits_with_its_colour_jitter(device, pictures):
    positions = np.arange(len(pictures))
    operations = draw_operations(0, positions, "3a", SIZE, "bicubic", MEAN)
    blends = draw_jitter(0, positions, 0.3)
    adjust = (functional.adjust_brightness, functional.adjust_contrast, functional.adjust_saturation)
    chosen = []
    jittered = []
    for picture, first, own in zip(pictures, operations[:, 0], blends, strict=True):
        if first[0] == Kind.BOX_ACROSS:
            picture = picture.filter(ImageFilter.GaussianBlur(radius_of(first)))
        else:
            picture = ImageOps.solarize(picture) if first[0] == Kind.SOLARIZE else transforms.Grayscale(3)(picture)
        chosen.append(picture)
        for kind, factor in zip(kinds_of(own), own[:, 0], strict=True):
            picture = adjust[kind](picture, float(factor))
        jittered.append(picture)
    assert_nearly_all_equal(operated(device, np.stack(pictures), operations), np.stack(chosen))
    with_jitter = np.hstack([operations, jitter_operations(blends)])
    assert_nearly_all_equal(operated(device, np.stack(pictures), with_jitter), np.stack(jittered), 2)


def test_three_augment_draws_each_a_third_of_the_time_and_radii_evenly():
    first = draw_operations(0, np.arange(9000), "3a", SIZE, "bicubic", MEAN)[:, 0]
    for kind in (Kind.SATURATION, Kind.SOLARIZE, Kind.BOX_ACROSS):
        assert (first[:, 0] == kind).mean() == pytest.approx(1 / 3, abs=0.02)
    radii = [[radius_of(each)] for each in first[first[:, 0] == Kind.BOX_ACROSS]]
    assert_same_distribution(radii, np.linspace([0.1], [2], 10_000))


@pytest.mark.parametrize(
    ("policy", "named"),
    [
        ("rand-m9-tweights", "'tweights'"),
        ("rand-m9-w0", "'w0'"),
        ("rand-m9.5", "'m9.5'"),
        ("rand-mstdinf", "'mstdinf'"),
        ("rand-m9-m5", "m twice"),
        ("rand-n17", "n from 1 to 16"),
        ("rand-p50", "p up to 1"),
        ("augmix-m5", "no policy 'augmix-m5'"),
        ("original", "no policy 'original'"),
    ],
)
def test_what_cannot_be_followed_is_refused_by_name(policy, named):
    with pytest.raises(UserError, match=named):
        parse_auto_augment(policy)


@pytest.mark.parametrize("policy", ["rand-m9-mstd0.5-inc1", "ta_wide", "3a"])
def test_the_loader_applies_a_policy_and_then_jitter_by_position_alone(store, device, policy):
    def first(**options):
        loader = Loader(store, size=24, source=32, batch=30, device=device, normalize=False, mean=MEAN, **options)
        return next(iter(loader)).images

    options = {"auto_augment": policy, "color_jitter": 0.3}
    planner = TrainingPlanner(StoredImages(Store(store), "train", 32), 24, 0.08, 0, mean=MEAN, **options)
    operations = planner.plan(0, 0, 30).operations
    assert (np.sort(operations[:, -3:, 0]) == [Kind.BRIGHTNESS, Kind.CONTRAST, Kind.SATURATION]).all()
    assert np.array_equal(planner.plan(0, 7, 5).operations, operations[7:12])
    assert not np.array_equal(planner.plan(1, 0, 30).operations[:, 0], operations[:, 0])
    one, other = first(views=2, **options)
    expected = operated(device, first().permute(0, 2, 3, 1), operations)
    assert np.array_equal(one.permute(0, 2, 3, 1).cpu(), expected)
    assert not torch.equal(one, other)


def check_against_numba(operate, device, size, count):
    for policy, images, kinds in (
        ("rand-m12-mmax12-mstd101-n1-p0.9", count, 12),
        ("3a", count // 8, 5),
        ("rand-inc1-n2-p1", count // 6, 2),
    ):
        operations = draw_operations(1, np.arange(images), policy, size, "random", MEAN)
        assert len(np.unique(operations[..., 0])) >= kinds
        pixels = noise(len(operations), size, size)
        pixels[2::3] = nearly_flat(1, size, size)
        ours = operated(device, pixels, operations, operate)
        assert_nearly_all_equal(ours, operated("cpu", pixels, operations), None if "n2" in policy else 1)


@pytest.mark.gpu
@pytest.mark.parametrize("size", [18, 224])
def test_the_kernels_really_run_and_agree(size):
    pytest.importorskip("triton")
    operate = operate_for_gpu(torch.device("cuda", 0))
    assert operate is not operate_with_numba
    check_against_numba(operate, "cuda", size, 200)


def test_the_cpu_stands_in_where_triton_cannot_launch(caplog):
    if torch.cuda.is_available():
        pytest.skip("Triton works here")
    assert operate_for_gpu.__wrapped__(torch.device("cpu")) is operate_with_numba
    assert "Running auto_augment on the CPU" in caplog.text


IN_TRITONS_INTERPRETER = """
from data.loader.test_auto_augment import check_against_numba
from data.loader.test_jitter_and_erasing import check_eraser
from fastimagenet.data.loader.augment import erase_with_triton, operate_with_triton
check_against_numba(operate_with_triton, "cpu", 20, 48)
check_eraser(erase_with_triton, "cpu")
print("agreed")
"""


@pytest.mark.lengthy
def test_the_kernels_agree_in_tritons_interpreter():
    pytest.importorskip("triton")
    outcome = run(sys.executable, "-c", IN_TRITONS_INTERPRETER, env=os.environ | {"TRITON_INTERPRET": "1"})
    assert outcome.ok().out == "agreed\n"


def test_a_run_fills_with_the_mean_of_its_weights_unless_the_recipe_has_one(store):
    def fill(**keys):
        phases = [{"epochs": 1, "size": 16, "source": 32, "batch": 4, "lr": 0.1}]
        recipe = Recipe(ranks=1, auto_augment="rand", phases=phases, **keys)
        images = StoredImages(Store(store), "train", 32)
        planner = training_planner(images, recipe, recipe.phases[0], 0, Preprocessing(mean=(0.2, 0.4, 0.6)))
        return list(int(planner.plan(0, 0, 1).operations[0, 0, -1]).to_bytes(3, "little"))

    assert fill() == [51, 102, 153]
    assert fill(mean=[0, 1, 0.2], std=[1, 1, 1]) == [0, 255, 51]


def test_a_stopped_loader_goes_on_with_the_same_pixels(store):
    options = {"auto_augment": "rand-m9-mstd0.5-inc1", "repeats": 3, "random_erasing": 0.5, "erasing_mode": "pixel"}
    unbroken, stopped, resumed = (Loader(store, size=16, batch=20, **options) for _ in range(3))
    next(iter(stopped))
    resumed.load_state_dict(stopped.state_dict())
    assert torch.equal(torch.cat([each.images for each in resumed]), torch.cat([each.images for each in unbroken])[20:])
