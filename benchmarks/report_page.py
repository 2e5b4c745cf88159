"""How large the page of a big sweep is, and how long it takes to answer. The runs are made up, and not trained.

Usage: python -m benchmarks.report_page [--settings 50] [--seeds 2] [--epochs 300] [--rounds 7]
It needs chromium on PATH.
"""

import argparse
import shutil
import statistics
import sys
import tempfile
import time
from pathlib import Path

from playwright.sync_api import sync_playwright

from fastimagenet.reports.page import write_page
from fastimagenet.reports.report import read_results

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from made_curves import make_large_sweep

CHART = "figure[data-name=top1-epochs]"
CLICKS = {
    "tick or untick a setting": ".legend input",
    "each seed, or the means": "#each-seed",
    "a log scale": f"{CHART} [data-axis='1']",
}
# Milliseconds until the first chart has been painted anew, until those in sight have, and until all have.
TIMED_CLICK = """async selector => {
  const frame = () => new Promise(done => requestAnimationFrame(() => setTimeout(done)));
  const busy = () => [...document.querySelectorAll("figure[aria-busy=true]")];
  const inSight = each => each.getBoundingClientRect().bottom > 0 && each.getBoundingClientRect().top < innerHeight;
  const start = performance.now();
  document.querySelector(selector).click();
  const stale = busy().length;
  do await frame(); while (stale && busy().length === stale);
  const first = performance.now() - start;
  while (busy().some(inSight)) await frame();
  const seen = performance.now() - start;
  while (busy().length) await frame();
  return [first, seen, performance.now() - start];
}"""


def main(settings: int, seeds: int, epochs: int, rounds: int) -> None:
    with tempfile.TemporaryDirectory() as scratch, sync_playwright() as playwright:
        sweep = make_large_sweep(Path(scratch, "sweep"), settings, seeds, epochs)
        path = Path(scratch, "report.html")
        started = time.perf_counter()
        write_page(read_results(sweep), None, path)
        seconds = time.perf_counter() - started
        print(
            f"{settings * seeds} runs of {epochs} epochs: {path.stat().st_size / 1e6:.1f} MB, made in {seconds:.1f} s"
        )
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=["--disable-gpu"])
        page = browser.new_page(viewport={"width": 1280, "height": 800})
        page.goto(path.as_uri())
        for what, done in (("the first chart", "figure svg"), ("all", "body:not(:has(figure[aria-busy=true]))")):
            page.wait_for_selector(done, timeout=300_000)
            print(f"Opening the page, until {what}: {page.evaluate('performance.now()') / 1000:.1f} s")
        page.locator(CHART).evaluate("figure => figure.scrollIntoView({block: 'center'})")
        tools = page.context.new_cdp_session(page)
        tools.send("Performance.enable")

        def cpu_seconds() -> float:
            metrics = tools.send("Performance.getMetrics")["metrics"]
            return next(each["value"] for each in metrics if each["name"] == "ThreadTime")

        print("\n| click | first chart, ms | those in sight | lowest to highest | all | the page's CPU time |")
        print("|---|---|---|---|---|---|")
        for name, selector in CLICKS.items():
            if page.locator(selector).count():
                before = cpu_seconds()
                clicks = [page.evaluate(TIMED_CLICK, selector) for _ in range(2 * rounds)]
                first, seen, whole = zip(*clicks, strict=True)
                spread = f"{min(seen):.0f} to {max(seen):.0f}"
                cpu = 1000 * (cpu_seconds() - before) / len(seen)
                first_ms, seen_ms, whole_ms = map(statistics.median, (first, seen, whole))
                print(f"| {name} | {first_ms:.0f} | {seen_ms:.0f} | {spread} | {whole_ms:.0f} | {cpu:.0f} |")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    for name, default in (("settings", 50), ("seeds", 2), ("epochs", 300), ("rounds", 7)):
        parser.add_argument(f"--{name}", type=int, default=default)
    main(**vars(parser.parse_args()))
