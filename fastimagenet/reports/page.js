// Hands each chart's spec to Vega, with the lines that are ticked. vega.py describes the data and the parameters.
"use strict";

const POINTS_A_CHART = 2400; // more would be slow to draw; zooming in brings the rest
const CROWD = 20; // as in vega.py
const NEAR = 30; // pixels from a point, within which its value is shown
const DRAG = 8; // pixels, from which a press is a drag

const all = (selector, root = document) => [...root.querySelectorAll(selector)];
const boxes = all(".legend input");
const eachSeed = document.getElementById("each-seed");
const tip = document.getElementById("tip");

function element(tag, text = "", ...children) {
  const made = document.createElement(tag);
  made.append(text, ...children);
  return made;
}

async function readData() {
  const bytes = Uint8Array.from(atob(document.getElementById("data").textContent), letter => letter.charCodeAt(0));
  return new Response(new Blob([bytes]).stream().pipeThrough(new DecompressionStream("gzip"))).json();
}

function isShown(trace) {
  return trace.role !== (eachSeed?.checked ? "mean" : "seed") && (boxes[trace.line]?.checked ?? true);
}

function formatted(value, digits) {
  const size = Math.abs(value);
  const notation = size >= 1e9 || (size > 0 && size < 1e-4) ? "scientific" : "standard";
  return value.toLocaleString("en", { maximumSignificantDigits: digits, notation });
}

// The range of an axis, as fitted_ranges in vega.py finds it.
class Extent {
  constructor(isLog, fromZero) {
    Object.assign(this, { isLog, fromZero, low: Infinity, high: -Infinity });
  }

  add(value) {
    if (this.isLog && value <= 0) return;
    if (value < this.low) this.low = value;
    if (value > this.high) this.high = value;
  }

  get isEmpty() {
    return this.low > this.high;
  }

  range() {
    if (this.isEmpty) this.add(this.isLog ? 1 : 0);
    if (this.fromZero) this.add(0);
    const { low, high } = this;
    if (low < high) return [low, high];
    const margin = Math.abs(low) / 20 || 1;
    return this.isLog ? [low / 2, low * 2] : [this.fromZero ? low : low - margin, high + margin];
  }
}

// Keep the points from x0 to x1 and their neighbours. If those are too many, keep each stretch's lowest and highest.
function thinned(trace, [x0, x1], most) {
  const { x, y, sd } = trace;
  if (y.length <= most) return { ...trace };
  const first = Math.max(x.findIndex(value => value >= x0) - 1, 0);
  const last = Math.min(x.findLastIndex(value => value <= x1) + 1, x.length - 1);
  const stride = Math.ceil(2 * (last - first + 1) / most);
  const kept = new Set([first]);
  for (let start = first; start <= last; start += stride) {
    let low = start;
    let high = start;
    for (let place = start; place < start + stride && place <= last; place++) {
      if (y[place] < y[low]) low = place;
      if (y[place] > y[high]) high = place;
    }
    kept.add(Math.min(low, high)).add(Math.max(low, high));
  }
  const places = [...kept.add(last)];
  const pick = values => (values.length ? places : []).map(place => values[place]);
  return { ...trace, x: pick(x), y: pick(y), sd: pick(sd) };
}

function showTip(event, ...children) {
  tip.replaceChildren(...children);
  tip.hidden = false;
  const left = Math.min(event.clientX + 14, document.documentElement.clientWidth - tip.offsetWidth - 6);
  const above = event.clientY - tip.offsetHeight - 14;
  tip.style.translate = `${Math.max(left, 6)}px ${above > 0 ? above : event.clientY + 20}px`;
}

function hideTip() {
  tip.hidden = true;
  for (const dot of all(".pointed")) dot.hidden = true;
}

function goToRuns(number, event) {
  // A finger has no other way to see a value, so its tap does only that.
  if (number && event.pointerType !== "touch") location.hash = `setting-${number}`;
}

class Chart {
  constructor(figure, described, config) {
    Object.assign(this, described, { figure, config, zoom: [null, null], plot: figure.querySelector(".plot") });
    this.log = this.axes?.map(axis => axis.scale === "log");
    if (this.axes) this.listen();
  }

  get distanceFromMiddle() {
    const { top, bottom } = this.figure.getBoundingClientRect();
    return Math.abs(top + bottom - innerHeight) / 2;
  }

  async draw() {
    const width = Math.max(this.plot.clientWidth, 200);
    // A chart without `axes` has its rows in its spec, and is made anew when they change.
    const rows = this.spec.data.values?.filter(isShown);
    const form = `${width} ${this.log} ${rows?.map(row => row.line)}`;
    const { datasets, values } = this.axes ? this.current() : {};
    if (form !== this.form) {
      this.form = form;
      await this.embed(width, rows, datasets, values);
    } else if (this.axes) {
      for (const [name, rows] of Object.entries(datasets)) this.view.data(name, rows);
      for (const [name, value] of Object.entries(values)) this.view.signal(name, value);
      await this.view.runAsync();
    }
  }

  current() {
    this.shown = this.traces.filter(isShown);
    const [across, every, tame] = [0, 1, 1].map(axis => new Extent(this.log[axis], this.axes[axis].from_zero));
    for (const trace of this.shown) for (const value of trace.x) across.add(value);
    const x = this.zoom[0] ?? across.range();
    for (const trace of this.shown) {
      trace.y.forEach((value, place) => {
        if (trace.x[place] < x[0] || trace.x[place] > x[1]) return;
        const extent = Math.abs(value) <= trace.limit && this.shown.length > 1 ? tame : every;
        const sd = trace.sd.length && trace.sd[place];
        extent.add(value);
        extent.add(value - sd);
        extent.add(value + sd);
      });
    }
    const y = this.zoom[1] ?? (tame.isEmpty ? every : tame).range();
    const bands = this.shown.filter(trace => trace.sd.length).length;
    const most = Math.max(POINTS_A_CHART / (this.shown.length + (this.shown.length > CROWD ? 0 : bands)), 24);
    const shaded = this.phases.find(isShown)?.line;
    const phases = this.phases.filter(phase => phase.line === shaded).map(phase => ({ ...phase }));
    const { key } = this;
    return {
      datasets: {
        [`${key}_traces`]: this.shown.map(trace => thinned(trace, x, most)),
        ...(this.isOfSettings ? {} : { [`${key}_phases`]: phases }),
      },
      values: { [`${key}_x`]: x, [`${key}_y`]: y, [`${key}_log`]: [...this.log] },
    };
  }

  async embed(width, rows, datasets, values) {
    const spec = { ...structuredClone(this.spec), config: this.config, width, autosize: "fit-x", padding: 4 };
    if (rows) spec.data.values = structuredClone(rows);
    if (this.axes) {
      // Fixed margins keep the charts in line with each other, and spare Vega a second layout at each change.
      const padding = { left: 62, right: this.hasTarget ? 48 : 16, top: 18, bottom: 42 };
      Object.assign(spec, { datasets, padding, autosize: "none", width: width - padding.left - padding.right });
      spec.params = Object.entries(values).map(([name, value]) => ({ name, value }));
      for (const { encoding } of spec.layer) {
        ["x", "y"].forEach((name, axis) => {
          const scale = encoding[name]?.scale;
          if (scale && !this.axes[axis].ticks.length) scale.type = this.log[axis] ? "log" : "linear";
        });
      }
    }
    this.view?.finalize();
    if (rows?.length === 0) return this.plot.firstElementChild.replaceChildren();
    const tooltip = (handler, event, item, value) => (value ? showTip(event, value) : hideTip());
    const options = { mode: "vega-lite", renderer: "svg", actions: false, defaultStyle: false, tooltip };
    const { view } = await vegaEmbed(this.plot.firstElementChild, spec, options);
    view.addEventListener("click", (event, item) => this.axes || goToRuns(item?.datum?.number, event));
    this.view = view;
  }

  listen() {
    const selection = this.plot.querySelector(".selection");
    const reset = this.figure.querySelector(".reset");
    const zoomTo = zoom => {
      this.zoom = zoom;
      reset.hidden = !zoom[0];
      redraw([this]);
    };
    let pressed = null;
    const release = () => {
      pressed = null;
      selection.hidden = true;
    };
    for (const button of all("[data-axis]", this.figure)) {
      button.addEventListener("click", () => {
        button.ariaPressed = this.log[button.dataset.axis] = !this.log[button.dataset.axis];
        zoomTo([null, null]);
      });
    }
    reset.addEventListener("click", () => zoomTo([null, null]));
    this.plot.addEventListener("dblclick", () => zoomTo([null, null]));
    this.plot.addEventListener("pointerdown", event => {
      if (event.button || !this.view) return;
      pressed = this.placeOf(event);
      this.plot.setPointerCapture(event.pointerId);
      this.point(event);
    });
    this.plot.addEventListener("pointermove", event => {
      if (!this.view) return;
      const box = pressed && this.boxOf(pressed, event);
      if (!box) return this.point(event);
      hideTip();
      const [top, bottom] = box[1] ?? [0, this.view.height()];
      this.put(selection, box[0][0], top);
      Object.assign(selection.style, { width: `${box[0][1] - box[0][0]}px`, height: `${bottom - top}px` });
    });
    this.plot.addEventListener("pointerup", event => {
      const box = pressed && this.boxOf(pressed, event);
      const values = (name, ends) => ends && ends.map(this.view.scale(name).invert).sort((one, two) => one - two);
      if (box) zoomTo([values("x", box[0]), values("y", box[1])]);
      else if (pressed && this.isOfSettings) goToRuns(this.nearest(event)?.trace.number, event);
      release();
    });
    this.plot.addEventListener("pointercancel", release);
    this.plot.addEventListener("pointerleave", event => event.pointerType === "touch" || hideTip());
  }

  // In pixels from the top left corner of the area within the axes.
  placeOf(event) {
    const { left, top } = this.plot.getBoundingClientRect();
    const padding = this.view.padding();
    return [event.clientX - left - padding.left, event.clientY - top - padding.top];
  }

  put(marker, x, y) {
    const { left, top } = this.view.padding();
    Object.assign(marker.style, { left: `${left + x}px`, top: `${top + y}px` });
    marker.hidden = false;
  }

  // A level drag, as any of a finger's is taken to be, chooses only x, and y then fits what is there.
  boxOf(start, event) {
    const sizes = [this.view.width(), this.view.height()];
    const [x, y] = this.placeOf(event).map((end, axis) =>
      [start[axis], end].map(place => Math.min(Math.max(place, 0), sizes[axis])).sort((one, two) => one - two));
    return x[1] - x[0] < DRAG ? null : [x, y[1] - y[0] < 2 * DRAG || event.pointerType === "touch" ? null : y];
  }

  nearest(event) {
    const [across, down] = this.placeOf(event);
    const [toX, toY] = [this.view.scale("x"), this.view.scale("y")];
    const [width, height] = [this.view.width(), this.view.height()];
    let found = null;
    let least = NEAR;
    for (const trace of this.shown.filter(each => each.role !== "dot")) {
      trace.y.forEach((value, place) => {
        const x = toX(trace.x[place]);
        if (!(Math.abs(x - across) <= least)) return;
        const y = toY(value);
        const distance = Math.hypot(x - across, y - down);
        if (distance <= least && x >= 0 && x <= width && y >= 0 && y <= height) {
          least = distance;
          found = { trace, place, x, y };
        }
      });
    }
    return found;
  }

  point(event) {
    hideTip();
    const found = this.nearest(event);
    if (!found) return;
    const { trace, place } = found;
    const dot = this.plot.querySelector(".pointed");
    this.put(dot, found.x, found.y);
    dot.style.background = trace.colour;
    const sd = trace.sd.length ? ` ± ${formatted(trace.sd[place], 2)}` : "";
    showTip(
      event,
      element("div", `${trace.number ? `#${trace.number} ` : ""}${trace.label}`),
      element("div", `${this.axes[1].title || "value"}: `, element("strong", formatted(trace.y[place], 5) + sd)),
      element("div", `${this.axes[0].title}: ${formatted(trace.x[place], 5)}`),
    );
  }
}

// One chart is drawn at a time, from the middle of the window outwards, so that the page never stops answering.
const stale = new Set();
let isDrawing = false;

async function redraw(charts) {
  for (const chart of charts) {
    stale.add(chart);
    chart.figure.ariaBusy = true;
  }
  if (isDrawing) return;
  isDrawing = true;
  while (stale.size) {
    const chart = [...stale].reduce((one, two) => (two.distanceFromMiddle < one.distanceFromMiddle ? two : one));
    stale.delete(chart);
    await chart.draw().catch(reportError);
    chart.figure.ariaBusy = stale.has(chart);
    await new Promise(resume => setTimeout(resume));
  }
  isDrawing = false;
}

function fillEpochs(details, [header, rows]) {
  const table = details.querySelector(".epochs");
  if (!table || table.rows.length) return;
  const row = (tag, cells) => element("tr", "", ...cells.map(cell => element(tag, cell)));
  table.createTHead().append(row("th", header));
  const body = table.createTBody();
  for (const cells of rows) body.append(row("td", cells));
}

function openLinkedRun() {
  const linked = document.getElementById(location.hash.slice(1));
  if (linked?.matches("details")) linked.open = true;
}

readData().then(data => {
  const charts = all("figure").map((figure, place) => new Chart(figure, data.charts[place], data.config));
  const redrawLines = () => redraw(charts);
  for (const box of [...boxes, eachSeed]) box?.addEventListener("change", redrawLines);
  for (const button of all("[data-tick]")) {
    button.addEventListener("click", () => {
      for (const box of boxes) box.checked = Number(box.dataset.number) <= Number(button.dataset.tick);
      redrawLines();
    });
  }
  all("details.run").forEach((details, place) => {
    details.addEventListener("toggle", () => fillEpochs(details, data.epochs[place]));
    if (details.open) fillEpochs(details, data.epochs[place]);
  });
  let width = null;
  new ResizeObserver(([{ contentRect }]) => {
    if (contentRect.width !== width) redraw(charts);
    width = contentRect.width;
  }).observe(document.querySelector("main"));
  addEventListener("scroll", hideTip);
  addEventListener("hashchange", openLinkedRun);
  openLinkedRun();
});
