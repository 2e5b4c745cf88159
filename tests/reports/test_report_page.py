"""The HTML report, in a real browser. Values are read off the drawn axes, as a reader would."""

import itertools
import re
import shutil
from xml.etree import ElementTree

import numpy as np
import pytest
from made_curves import make_curves, make_large_sweep
from made_runs import TABLE, made_records, make_imagenet_run, make_run
from made_sweeps import make_failed, make_seeds
from playwright.sync_api import sync_playwright

from fastimagenet.reports.page import write_page
from fastimagenet.reports.plot import write_plot
from fastimagenet.reports.report import default_target, read_results
from fastimagenet.runs.metrics import MULTI_LABEL

ODD_NAME = "\"><img src=x onerror=alert(1)>{{7*7}}$_$'&amp;"
ODD_VALUE = "</script><!--猫'+datum.x+\"\\"
WIDTHS = pytest.mark.parametrize("width", [1280, 360])


@pytest.fixture(scope="module")
def browser():
    if not (chromium := shutil.which("chromium")):
        pytest.skip("needs chromium on PATH")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium, args=["--disable-gpu"])


@pytest.fixture
def visit(browser):
    """Opens a page, which must neither fail nor ask for anything."""
    page, trouble = browser.new_page(has_touch=True), []

    def open_page(path, width=1280):
        page.on("request", lambda request: request.url == path.as_uri() or trouble.append(request.url))
        page.on("pageerror", lambda error: trouble.append(error))
        page.on("console", lambda message: trouble.append(message.text))
        page.on("dialog", lambda dialog: (trouble.append(dialog.message), dialog.dismiss()))
        page.set_viewport_size({"width": width, "height": 800})
        page.goto(path.as_uri())
        return drawn(page)

    yield open_page
    page.close()
    assert trouble == []


def drawn(page):
    page.wait_for_function("!document.querySelector('figure[aria-busy=true]')", timeout=120_000)
    return page


def page_of(folder, *paths):
    reports = [result for path in paths for result in read_results(path)]
    write_page(reports, default_target(reports), folder / "report.html")
    return folder / "report.html"


def fits(page, width):
    return page.evaluate("document.documentElement.scrollWidth") <= width


class Chart:
    def __init__(self, page, name):
        self.page = drawn(page)
        self.figure = page.locator(f"figure[data-name='{name}']")

    def marks(self, layer):
        return self.figure.locator(f"g.role-mark[class*=' {layer}_'] > *")

    def ticks(self, axis):
        """Each label's value, and its pixel within the chart."""
        labels = self.figure.locator(".role-axis-label").nth("xy".index(axis)).locator("text[opacity='1']")
        found = labels.evaluate_all("all => all.map(each => [each.textContent, each.getAttribute('transform')])")
        # A label's baseline lies four pixels below its grid line.
        return {
            float(text.replace(",", "").replace("\N{MINUS SIGN}", "-")): numbers_in(place)["xy".index(axis)]
            - 4 * (axis == "y")
            for text, place in found
            if text
        }

    def values(self, axis, pixels, log=False):
        ticks = self.ticks(axis)
        values = np.polyval(np.polyfit([*ticks.values()], np.log([*ticks]) if log else [*ticks], 1), pixels)
        return np.exp(values) if log else values

    def paths(self, layer="lines"):
        """The points of each, in pixels, by its colour."""
        script = (
            "all => all.map(each => [each.getAttribute('stroke') ?? each.getAttribute('fill'), each.getAttribute('d')])"
        )
        return [(tint, np.reshape(numbers_in(d), (-1, 2))) for tint, d in self.marks(layer).evaluate_all(script)]

    def on_screen(self, x, y):
        self.figure.evaluate("figure => figure.scrollIntoView({block: 'end'})")
        self.page.evaluate("new Promise(done => requestAnimationFrame(() => requestAnimationFrame(done)))")
        left, top = self.figure.locator("svg > g").evaluate("g => [g.getScreenCTM().e, g.getScreenCTM().f]")
        return left + x, top + y

    def press(self, name):
        self.figure.get_by_role("button", name=name).click()
        drawn(self.page)


def numbers_in(text):
    return [float(each) for each in re.findall(r"-?[\d.]+(?:e[-+]?\d+)?", text)]


def colour_of(badge):
    return "#" + bytes(map(int, numbers_in(badge.evaluate("each => each.style.backgroundColor")))).hex()


@pytest.fixture(scope="module")
def five_runs(tmp_path_factory):
    root = tmp_path_factory.mktemp("page")
    paths = [
        make_run(root / ODD_NAME, flip_averaged=True),
        make_run(root / "going", made_records()[:11]),
        make_run(root / "starting", []),
        root / f"{'long' * 30}.tsv",
        root / "cut.tsv",
    ]
    paths[3].write_text(TABLE)
    paths[4].write_text(TABLE.replace("0.5", "0") + "3\t<b>")
    return page_of(root, *paths)


@pytest.fixture(scope="module")
def sweep(tmp_path_factory):
    """Settings 1 to 3 have finished, 4 is at step 17 of 200, 5 diverged, 6 failed at its start, and 7 is a table."""
    out = tmp_path_factory.mktemp("sweep") / "runs"
    for rate, final in ((0.01, 60), (0.03, 70), (0.1, 74)):
        make_curves(out, f"lr-{rate}", final, {"lr": rate}, seeds=3)
    make_curves(out, "lr-1", 50, {"lr": 1.0}, logs=20, stop=17)
    make_curves(out, "lr-3", 20, {"lr": 3.0}, stop=900, diverges=True)
    make_failed(out, "lr-10", {"lr": 10.0})
    out.with_name("other.tsv").write_text(TABLE)
    return page_of(out.parent, out, out.with_name("other.tsv"))


@WIDTHS
def test_the_page_fits_and_names_stay_text(visit, five_runs, width):
    page = visit(five_runs, width)
    assert fits(page, width)
    first = page.locator("#comparison tbody tr").first
    assert first.locator(".name").inner_text() == f"{ODD_NAME} (flip-averaged)"
    assert first.locator("td").all_inner_texts() == ["5", "76.500", "76.500", "93.250", "93.500", "0.01861", "143"]
    assert page.locator("img, b").count() == 0
    boxes = [chart.bounding_box() for chart in page.locator("figure svg").all()]
    assert len(boxes) == 9 and all(box["width"] > 280 for box in boxes)
    assert len({box["x"] for box in boxes}) == (2 if width > 1000 else 1)
    assert page.locator("table.phases").count() == 2
    assert "University of Washington" in page.locator("footer").text_content()

    # The target's label is clear of every run.
    chart = Chart(page, "top5-hours")
    label = chart.marks("label")
    assert label.text_content() == "target93%" and page.locator("[class*='role-mark target_'] > *").count() == 2
    left = label.bounding_box()["x"]
    assert all(box["x"] + box["width"] < left for box in (each.bounding_box() for each in chart.marks("lines").all()))
    assert left + label.bounding_box()["width"] < width

    # A row at 0 hours has no place on the log scale.
    cut = dict(chart.paths())[colour_of(page.locator(".legend label", has_text="cut").locator(".badge"))]
    assert chart.values("x", cut[:, 0], log=True) == pytest.approx([1, 1.5], rel=0.05)


def test_hiding_a_run_shades_the_next_and_a_run_leads_to_its_epochs(visit, five_runs):
    page = visit(five_runs)
    chart = Chart(page, "loss")

    def shaded_until():
        left, _, width, *_ = numbers_in(chart.marks("phases").get_attribute("d"))
        return chart.values("x", left + width)

    assert chart.marks("lines").count() == 2 and shaded_until() == pytest.approx(5, abs=0.02)
    page.get_by_role("checkbox").first.uncheck()
    drawn(page)
    assert chart.marks("lines").count() == 1 and shaded_until() == pytest.approx(3.5, abs=0.02)
    page.locator("#comparison a").first.click()
    page.locator("details[open] .epochs th", has_text="top-1 (flip-averaged)").wait_for()
    assert page.locator("details[open] .epochs tbody tr").count() == 3


def test_one_table(visit, cli, tmp_path):
    (tmp_path / f"{ODD_NAME}.tsv").write_text(TABLE + "3\t2.0")
    cli("report", tmp_path / f"{ODD_NAME}.tsv", "--html", tmp_path / "report.html", "--target", "top1=76").ok()
    page = visit(tmp_path / "report.html")
    assert page.title() == f"{ODD_NAME} - fastimagenet"
    assert "reached 76% top-1 in epoch 1" in page.inner_text("main")
    assert f"{ODD_NAME}.tsv, line 5: left out" in page.inner_text(".notes")
    assert page.locator("figcaption .title").first.inner_text() == "Top-1 accuracy against hours"
    chart = Chart(page, "top1-hours")
    ring = numbers_in(chart.marks("rings").get_attribute("transform"))
    assert chart.values("x", ring[0]) == pytest.approx(1, abs=0.01)


@pytest.mark.lengthy
@WIDTHS
def test_a_sweeps_settings(visit, sweep, width):
    page = visit(sweep, width)
    assert fits(page, width) and "target" not in page.inner_text("main").lower()
    verdicts = page.locator("#settings tbody td:last-child").all_inner_texts()
    assert verdicts[3:6] == ["unfinished", "1 diverged", "not started"]
    assert page.locator(".legend .name").all_inner_texts() == [
        *(f"lr={rate}, 3 seeds" for rate in (0.1, 0.03, 0.01)),
        *("lr=1, seed 0 (unfinished)", "lr=3, seed 0 (diverged)", "lr=10, seed 0 (not started)", "other"),
    ]

    # A setting has one number and one colour.
    colours = {badge.inner_text(): colour_of(badge) for badge in page.locator("#settings .badge").all()}
    assert len({*colours.values()}) == 7
    shown = page.locator(".badge, [class*='role-mark numbers_'] > text").evaluate_all(
        "all => all.map(each => [each.textContent, each.style.backgroundColor || getComputedStyle(each).fill])"
    )
    assert len(shown) > 80 and all(colours[text] == "#" + bytes(map(int, numbers_in(rgb))).hex() for text, rgb in shown)

    # The seeds end at 74, 75 and 76.
    chart = Chart(page, "top1-epochs")
    assert chart.values("y", dict(chart.paths())[colours["1"]][-1, 1]) == pytest.approx(75, abs=0.2)
    assert chart.values("y", dict(chart.paths("bands"))[colours["1"]][5:7, 1]) == pytest.approx([74, 76], abs=0.2)
    page.get_by_label("each seed").check()
    drawn(page)
    ends = [points[-1, 1] for tint, points in chart.paths() if tint == colours["1"]]
    assert sorted(chart.values("y", ends)) == pytest.approx([74, 75, 76], abs=0.2) and not chart.paths("bands")

    # The rate has a log scale, and a point leads to its setting's runs, as its number in the table does.
    chart = Chart(page, "sweep")
    ((_, line),) = chart.paths("joined")
    assert chart.values("x", line[:, 0], log=True) == pytest.approx([0.01, 0.03, 0.1], rel=0.03)
    assert chart.values("y", line[:, 1]) == pytest.approx([61, 71, 75], abs=0.1)
    page.mouse.click(*chart.on_screen(*line[1]))
    linked = page.locator("#comparison :target .name")
    assert linked.all_inner_texts() == [f"lr-0.03_seed-{seed}" for seed in range(3)]
    page.locator("#settings a").nth(5).click()
    assert linked.all_inner_texts() == ["lr-10_seed-0"] and 0 < linked.bounding_box()["y"] < 800
    assert "7" in Chart(page, "trade-offs").marks("numbers").all_text_contents()


@pytest.mark.lengthy
@WIDTHS
def test_axes_fit_the_runs_that_are_shown(visit, sweep, width, tmp_path):
    page = visit(sweep, width)
    chart = Chart(page, "loss")
    at_first = [*chart.ticks("y")]
    assert 2 <= min(at_first) < 3 and 5 <= max(at_first) < 8
    # Only the two runs that have not finished have dashes, and a mark at their end.
    dashes = chart.marks("lines").evaluate_all("all => all.map(each => each.getAttribute('stroke-dasharray'))")
    assert dashes == ["5,3"] * 2 + ["1,0"] * 3
    assert len({*chart.marks("ends").evaluate_all("all => all.map(each => each.getAttribute('d'))")}) == 2

    write_plot(read_results(sweep.with_name("runs")), None, tmp_path / "loss.svg", names=["loss"])
    axes = [each for each in ElementTree.parse(tmp_path / "loss.svg").iter() if "axis-label" in each.get("class", "")]
    assert [*map(float, axes[1].itertext())] == at_first

    page.get_by_role("button", name="none").click()
    assert not Chart(page, "loss").paths()
    page.get_by_label("lr=1, seed 0").check()
    drawn(page)
    assert chart.values("x", chart.paths()[0][1][:, 0]) == pytest.approx([10 / 200, 17 / 200], abs=0.001)
    page.get_by_label("lr=1, seed 0").uncheck()
    page.get_by_label("diverged").check()
    chart.press("log y")
    assert chart.values("y", chart.paths()[0][1][-1, 1], log=True) == pytest.approx(7e29, rel=0.5)


@pytest.mark.lengthy
@WIDTHS
def test_pointing_and_zooming(visit, sweep, width):
    page = visit(sweep, width)
    chart = Chart(page, "top1-epochs")
    best = chart.paths()[-1][1]
    place = chart.on_screen(*best[-1])
    (page.mouse.move if width > 1000 else page.touchscreen.tap)(*place)
    assert page.inner_text("#tip").splitlines() == ["#1 lr=0.1, 3 seeds", "top-1, %: 75 ± 1", "epochs done: 6"]
    box = page.locator("#tip").bounding_box()
    assert 0 <= box["x"] <= width - box["width"]

    whole = chart.ticks("x"), chart.ticks("y")
    start, end = chart.on_screen(best[3, 0] - 3, 100), chart.on_screen(best[5, 0] + 3, 100)
    if width > 1000:
        page.mouse.move(*start)
        page.mouse.down()
        page.mouse.move(*end, steps=3)
        page.mouse.up()
    else:
        touch = page.context.new_cdp_session(page)
        for kind, x in (("Start", start[0]), ("Move", start[0] + 30), ("Move", end[0]), ("End", None)):
            points = [] if x is None else [{"x": x, "y": start[1]}]
            touch.send("Input.dispatchTouchEvent", {"type": f"touch{kind}", "touchPoints": points})
    chart.figure.get_by_role("button", name="reset zoom").wait_for()
    drawn(page)
    assert (min(chart.ticks("x")), max(chart.ticks("x"))) == (4, 6) and min(chart.ticks("y")) >= 50
    chart.press("reset zoom")
    assert (chart.ticks("x"), chart.ticks("y")) == whole
    chart.press("log x")
    assert chart.values("x", chart.paths()[-1][1][:, 0], log=True) == pytest.approx(range(1, 7), rel=0.02)


@pytest.mark.lengthy
@WIDTHS
def test_two_keys_make_a_grid_and_the_verdict_is_in_sight(visit, tmp_path, width):
    out = tmp_path / "sweep"
    teachers = [f"/data/{'models/' * 12}{name}/{'weights/' * 12}{ODD_VALUE}" for name in ("small", "large")]
    for number, (teacher, rate) in enumerate(itertools.product(teachers, (0.1, 0.03))):
        finals = [70.0 - 5 * number, 71.0 - 5 * number] if number < 3 else [None]
        make_seeds(out, f"lr-{rate}_{number}", finals, {"holdout": 0.1, "teacher": teacher, "lr": rate})
    page = visit(page_of(tmp_path, out), width)
    assert fits(page, width) and "held-out training images" in page.inner_text("#settings")
    verdict = page.locator("#settings tbody td:last-child").nth(2)
    assert verdict.inner_text() == "-10.00, worse (p = 0.005)"
    assert page.locator("#settings .scroll").evaluate("each => each.scrollWidth <= each.clientWidth")
    values = page.locator("#settings td[data-name=teacher]").all_inner_texts()
    assert "small" in values[0] and "large" in values[2] and values[0].endswith(ODD_VALUE[-6:])
    labels = page.locator(".legend .name").all_inner_texts()
    assert "small" in labels[0] and "large" in labels[2]

    grid = Chart(page, "sweep").figure
    rates, teachers = (axis.locator("text").all_text_contents() for axis in grid.locator(".role-axis-label").all())
    assert rates == ["0.03", "0.1"] and "large" in teachers[0] and "small" in teachers[1]
    cells = {text: grid.locator("text", has_text=text).bounding_box() for text in ("70.50 ±", "65.50 ±", "diverged")}
    assert cells["diverged"]["y"] < cells["65.50 ±"]["y"] == cells["70.50 ±"]["y"]
    assert cells["65.50 ±"]["x"] + cells["65.50 ±"]["width"] < cells["70.50 ±"]["x"]
    grid.locator("text", has_text="65.50 ±").click()
    assert page.locator("#comparison :target .name").first.inner_text() == "lr-0.03_1_seed-0 (held-out)"


@pytest.mark.lengthy
def test_runs_that_have_no_rank_yet_are_in_the_order_of_their_values(visit, tmp_path):
    for rate in (0.1, 0.03):
        make_curves(tmp_path / "sweep", f"lr-{rate}", 60, {"lr": rate}, stop=17)
    page = visit(page_of(tmp_path, tmp_path / "sweep"))
    assert page.locator("#settings td[data-name=lr]").all_inner_texts() == ["0.03", "0.1"]
    assert page.locator("#comparison .name").all_inner_texts() == ["lr-0.03_seed-0", "lr-0.1_seed-0"]


@pytest.mark.lengthy
def test_three_keys_and_multi_label_runs(visit, tmp_path):
    out = tmp_path / "sweep"
    for number, keys in enumerate(itertools.product(("constructor", ODD_VALUE), (0.0, 1e-4, 1e-2), (0.0, 0.2))):
        varied = dict(zip(("teacher", "weight_decay", "mixup"), keys, strict=True))
        make_curves(out, f"run-{number}", 60 + number, varied, measures=MULTI_LABEL)
    page = visit(page_of(tmp_path, out))
    titles = page.locator("figcaption .title").all_inner_texts()
    assert {f"Final mAP against {key}" for key in (*varied, "time")} | {"F1 against epochs"} <= set(titles)
    assert "top-" not in page.inner_text("main").lower()
    labels = Chart(page, "sweep-teacher").figure.locator(".role-axis-label").last.locator("text").all_text_contents()
    assert labels == [ODD_VALUE, "constructor"]
    chart = Chart(page, "sweep-mixup")
    assert chart.values("y", chart.paths("joined")[0][1][:, 1]) == pytest.approx([70, 71], abs=0.1)


@pytest.mark.lengthy
def test_the_axis_of_a_key_that_is_no_number_fits_the_ticked_settings(visit, tmp_path):
    for teacher, final in (("poor", 10), ("fair", 70), ("good", 72)):
        make_curves(tmp_path / "sweep", teacher, final, {"teacher": teacher})
    page = visit(page_of(tmp_path, tmp_path / "sweep"))
    assert min(Chart(page, "sweep").ticks("x")) <= 20
    page.get_by_label("teacher=poor").uncheck()
    assert min(Chart(page, "sweep").ticks("x")) > 69
    for teacher in ("fair", "good"):
        page.get_by_label(f"teacher={teacher}").uncheck()
    assert Chart(page, "sweep").figure.locator("svg").count() == 0
    page.get_by_label("teacher=poor").check()
    assert "poor" in Chart(page, "sweep").figure.inner_text()


@pytest.mark.lengthy
def test_a_hundred_runs_of_300_epochs(visit, tmp_path):
    path = page_of(tmp_path, make_large_sweep(tmp_path / "sweep"))
    assert path.stat().st_size < 10_000_000
    page = visit(path)
    chart = Chart(page, "top1-epochs")
    assert len(chart.paths()) == 50
    page.get_by_role("button", name="first 5").click()
    assert len(Chart(page, "top1-epochs").paths("bands")) == 5
    page.get_by_role("checkbox").first.uncheck()
    assert [len(points) for _, points in Chart(page, "top1-epochs").paths()] == [300] * 4


@pytest.mark.parametrize("width", [1280, pytest.param(360, marks=pytest.mark.lengthy)])
def test_the_page_gives_the_verdicts_and_draws_the_published_curve_with_its_credit(visit, cli, tmp_path, width):
    good = make_imagenet_run(tmp_path / "good", "ffcv-40-epochs", [6.0, 17.0, 29.0, 35.0, 40.0])
    bad = make_imagenet_run(tmp_path / ODD_NAME, "ffcv-40-epochs", [0.1] * 5, seed=1)
    cli("report", good, bad, "--html", tmp_path / "report.html").ok()
    page = visit(tmp_path / "report.html", width)
    assert fits(page, width)
    assert "On track" in page.locator(".track:not(.off)").inner_text()
    assert page.locator(".track.off h3 .name").inner_text() == ODD_NAME
    assert "the right labels" in page.locator(".track.off").inner_text()
    chart = Chart(page, "published-ffcv-40-epochs")
    assert chart.marks("published").is_visible() and [len(points) for _, points in chart.paths()] == [40, 5, 5]
    assert "Leclerc" in chart.figure.inner_text()
    assert "libffcv/ffcv-imagenet" in page.inner_text("main")
