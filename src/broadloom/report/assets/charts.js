"use strict";

// Charts come in this order. Any other metric gets one of its own after them.
const KNOWN = [
  { title: "Reward", keys: /^reward($|\/)/ },
  { title: "Validation reward", keys: /^validation_reward/ },
  { title: "Standard deviation of the reward", keys: /^reward_std/, fromZero: true },
  { title: "Loss", keys: /^loss$/, mayBeLogarithmic: true },
  { title: "Validation loss", keys: /^validation_loss/, mayBeLogarithmic: true },
  { title: "Gradient norm", keys: /^grad_norm$/, mayBeLogarithmic: true },
  { title: "Learning rate", keys: /^lr$/, fromZero: true },
  { title: "Tokens a second", keys: /^tokens_per_s$/, fromZero: true },
  { title: "MFU, %", keys: /^mfu$/, fromZero: true, unit: 0.01 },
  { title: "Peak memory, GiB", keys: /^memory_/, fromZero: true, unit: 2 ** 30 },
  { title: "Target tokens a step", keys: /^target_tokens$/, fromZero: true },
];
const DASHES = [[], [6, 3], [2, 3], [9, 3, 2, 3]];
const DASH_SIGNS = ["\u2014", "- -", "\u00b7\u00b7\u00b7", "-\u00b7-"];
const MARGIN = { left: 52, right: 14, top: 10, bottom: 20 };

const byId = (id) => document.getElementById(id);
const colour = (name) => getComputedStyle(document.body).getPropertyValue(`--${name}`);
const view = { zoom: null, pointer: null, dragStart: null }; // in units of the axis, and shared by all charts

function element(tag, parent, text = "", className = "") {
  return parent.appendChild(Object.assign(document.createElement(tag), { textContent: text, className }));
}

function floats(base64) {
  const text = atob(base64);
  const bytes = new Uint8Array(text.length);
  for (let index = 0; index < text.length; index++) bytes[index] = text.charCodeAt(index);
  return new Float32Array(bytes.buffer);
}

function formatted(value, digits = 5) {
  const size = Math.abs(value);
  if (size > 0 && size < 1e-3) return Number(value.toPrecision(digits)).toExponential();
  const [factor, suffix] = [[1e12, "T"], [1e9, "B"], [1e6, "M"], [1e3, "k"]].find(([f]) => size >= f) ?? [1, ""];
  return Number((value / factor).toPrecision(digits)) + suffix;
}

// Round values between two others, at least `finest` apart.
function ticks(low, high, finest = 0) {
  const rough = Math.max((high - low) / 5, finest);
  const power = 10 ** Math.floor(Math.log10(rough));
  const gap = power * [1, 2, 5, 10].find((factor) => factor * power >= rough);
  const first = Math.ceil(low / gap);
  return Array.from({ length: Math.floor(high / gap) - first + 1 }, (_, index) => (first + index) * gap);
}

function logarithmicTicks(low, high) {
  if (high - low >= 3) return ticks(low, high, 1).map((exponent) => 10 ** exponent);
  if (high - low < 1) return ticks(10 ** low, 10 ** high);
  return [0, 1, 2, 3].flatMap((decade) => [1, 2, 5].map((factor) => factor * 10 ** (Math.floor(low) + decade)))
    .filter((value) => value >= 10 ** low && value <= 10 ** high);
}

function firstAtOrAfter(sorted, value) {
  let [low, high] = [0, sorted.length - 1];
  while (low < high) {
    const middle = (low + high) >> 1;
    if (sorted[middle] < value) low = middle + 1;
    else high = middle;
  }
  return low;
}

// The part of a curve that is in view, as one point for each pixel at most: its mean, and the range around it.
function pointsInView(curve, xs, [left, right], toPixel) {
  const points = [];
  for (let index = Math.max(0, firstAtOrAfter(xs, left) - 1), end = firstAtOrAfter(xs, right); index <= end; index++) {
    const x = Math.round(toPixel(xs[index]));
    if (points.at(-1)?.x !== x) points.push({ x, sum: 0, count: 0, low: Infinity, high: -Infinity });
    const point = points.at(-1);
    point.sum += curve.mean[index];
    point.count += 1;
    point.low = Math.min(point.low, (curve.low ?? curve.mean)[index]);
    point.high = Math.max(point.high, (curve.high ?? curve.mean)[index]);
  }
  const reach = Number(byId("smoothing").value);
  points.forEach((point, index) => {
    const radius = Math.min(reach, index, points.length - 1 - index);
    const near = points.slice(index - radius, index + radius + 1).filter(({ x }) => Math.abs(x - point.x) <= 2 * reach);
    point.mean = near.reduce((sum, it) => sum + it.sum, 0) / near.reduce((count, it) => count + it.count, 0);
  });
  return points;
}

class Chart {
  constructor(kind, keys) {
    this.kind = { unit: 1, ...kind };
    this.curves = runs.flatMap((run) => keys.filter((key) => run.curves.has(key)).map((key) => (
      { ...run.curves.get(key), run, dash: keys.indexOf(key) % DASHES.length, label: keys.length > 1 ? label(key) : "" }
    )));
    const card = element("div", byId("charts"), "", "card");
    const legend = keys.map((key, index) => `${DASH_SIGNS[index % DASHES.length]} ${label(key)}`).join("\u2003");
    element("span", element("h3", card, kind.title), keys.length > 1 ? legend : "", "note");
    this.canvas = element("canvas", card);
    this.canvas.setAttribute("role", "img");
    this.canvas.setAttribute("aria-label", kind.title);
    this.readout = element("output", card);
    this.listen();
  }

  listen() {
    const on = (name, change) => this.canvas.addEventListener(name, (event) => { change(event); drawAll(); });
    const position = ({ offsetX }) => {
      const [left, right] = extent();
      const share = (offsetX - MARGIN.left) / (this.canvas.clientWidth - MARGIN.left - MARGIN.right);
      return left + Math.min(1, Math.max(0, share)) * (right - left);
    };
    on("pointermove", (event) => { view.pointer = position(event); });
    on("pointerleave", () => { view.pointer = view.dragStart = null; });
    on("dblclick", (event) => {
      view.zoom = null;
      view.pointer = position(event);
    });
    on("pointerdown", (event) => {
      view.dragStart = position(event);
      this.canvas.setPointerCapture(event.pointerId);
    });
    on("pointerup", (event) => {
      const [left, right] = extent();
      const chosen = [view.dragStart ?? position(event), position(event)].sort((a, b) => a - b);
      if (chosen[1] - chosen[0] > Math.max(1, (right - left) / 100)) view.zoom = chosen;
      view.dragStart = null;
      view.pointer = position(event);
    });
  }

  draw(axis, span) {
    const { clientWidth: width, clientHeight: height } = this.canvas;
    Object.assign(this.canvas, { width: width * devicePixelRatio, height: height * devicePixelRatio });
    const pen = this.canvas.getContext("2d");
    pen.scale(devicePixelRatio, devicePixelRatio);
    const box = { left: MARGIN.left, right: width - MARGIN.right, top: MARGIN.top, bottom: height - MARGIN.bottom };
    const toX = (value) => box.left + ((value - span[0]) / (span[1] - span[0])) * (box.right - box.left);
    const shown = this.curves.map((curve) => pointsInView(curve, curve[axis], span, toX));
    const { toY, marks } = this.verticalScale(shown.flat(), box);
    drawGrid(pen, box, ticks(...span, 1).map((value) => [toX(value), value]), marks);
    pen.beginPath();
    pen.rect(box.left - 3, 0, box.right - box.left + 6, box.bottom + 1);
    pen.clip();
    for (const run of runs) {
      for (const restart of run.restarts) drawUpright(pen, box, toX(restart[axis]), colour(run.colour), [3, 4]);
    }
    this.curves.forEach((curve, index) => drawCurve(pen, curve, shown[index], toY));
    for (const at of [view.pointer, view.dragStart]) if (at !== null) drawUpright(pen, box, toX(at), colour("text"), []);
    this.showValues(axis, toX(view.pointer) > width / 2);
  }

  verticalScale(points, box) {
    const { unit, fromZero, mayBeLogarithmic } = this.kind;
    let low = Math.min(...points.map((point) => point.low), fromZero ? 0 : Infinity) / unit;
    let high = Math.max(...points.map((point) => point.high)) / unit;
    const logarithmic = mayBeLogarithmic && byId("logarithmic").checked && low > 0;
    const warp = logarithmic ? Math.log10 : (value) => value;
    [low, high] = [warp(low), warp(high)];
    const room = (high - low || Math.abs(high) || 1) * 0.05;
    [low, high] = [fromZero ? low : low - room, high + room];
    const toY = (value) => box.bottom - ((warp(value / unit) - low) / (high - low)) * (box.bottom - box.top);
    return { toY, marks: (logarithmic ? logarithmicTicks : ticks)(low, high).map((value) => [toY(value * unit), value]) };
  }

  showValues(axis, onTheLeft) {
    this.readout.replaceChildren();
    this.readout.style.left = onTheLeft ? "72px" : "";
    this.readout.style.right = onTheLeft ? "" : "28px";
    for (const curve of view.pointer === null ? [] : this.curves) {
      const xs = curve[axis];
      let index = firstAtOrAfter(xs, view.pointer);
      if (index > 0 && view.pointer - xs[index - 1] < xs[index] - view.pointer) index -= 1;
      const line = element("div", this.readout);
      element("i", line, "", "dot").style.background = colour(curve.run.colour);
      const value = formatted(curve.mean[index] / this.kind.unit);
      line.append(`${curve.label} ${value} at step ${curve.step[index].toLocaleString("en")}`);
    }
  }
}

function drawGrid(pen, box, across, upwards) {
  Object.assign(pen, { font: "11px system-ui, sans-serif", textBaseline: "middle", fillStyle: colour("rule") });
  for (const [y] of upwards) pen.fillRect(box.left, Math.round(y), box.right - box.left, 1);
  Object.assign(pen, { fillStyle: colour("faint"), textAlign: "right" });
  for (const [y, value] of upwards) pen.fillText(formatted(value), box.left - 6, y);
  pen.textAlign = "center";
  for (const [x, value] of across) pen.fillText(formatted(value, 7), x, box.bottom + 12);
}

function drawUpright(pen, box, x, strokeStyle, dash) {
  Object.assign(pen, { strokeStyle, lineWidth: 1, globalAlpha: 0.6 });
  pen.setLineDash(dash);
  pen.stroke(new Path2D(`M${Math.round(x) + 0.5} ${box.top}V${box.bottom}`));
}

function drawCurve(pen, curve, points, toY) {
  const ink = colour(curve.run.colour);
  Object.assign(pen, { strokeStyle: ink, fillStyle: ink, lineWidth: 1.5, lineJoin: "round", globalAlpha: 0.3 });
  for (const { x, low, high } of points) pen.fillRect(x - 0.5, toY(high) - 0.5, 1, toY(low) - toY(high) + 1);
  pen.globalAlpha = 1;
  pen.setLineDash(DASHES[curve.dash]);
  pen.stroke(new Path2D(`M${points.map(({ x, mean }) => `${x} ${toY(mean)}`).join("L")}`));
  for (const { x, mean } of points.length <= 25 ? points : []) {
    pen.beginPath();
    pen.arc(x, toY(mean), 2.2, 0, 2 * Math.PI);
    pen.fill();
  }
}

function label(key) {
  return key.replace(/^(memory_|(validation_loss|(validation_)?reward(_std)?)\/)/, "").replace(/^(validation_loss|(validation_)?reward(_std)?)$/, "all");
}

function extent() {
  const lines = charts.flatMap((chart) => chart.curves.map((curve) => curve[byId("axis").value]));
  const [first, last] = [Math.min(...lines.map((xs) => xs[0])), Math.max(...lines.map((xs) => xs.at(-1)))];
  return view.zoom ?? (last > first ? [first < last / 10 ? 0 : first, last] : [first - 1, last + 1]);
}

function drawAll() {
  const span = extent();
  for (const chart of charts) chart.draw(byId("axis").value, span);
}

const decoded = (curve) => Object.fromEntries(Object.entries(curve).map(([name, text]) => [name, floats(text)]));
const runs = JSON.parse(byId("runs").textContent).map((run, index) => ({
  restarts: run.restarts,
  colour: `run-${index % 8}`,
  curves: new Map(Object.entries(run.curves).map(([key, curve]) => [key, decoded(curve)])),
}));
const allKeys = [...new Set(runs.flatMap((run) => [...run.curves.keys()]))];
const otherKeys = allKeys.filter((key) => !KNOWN.some((kind) => kind.keys.test(key)));
const charts = [
  ...KNOWN.map((kind) => [kind, allKeys.filter((key) => kind.keys.test(key))]),
  ...otherKeys.map((key) => [{ title: key[0].toUpperCase() + key.slice(1).replaceAll("_", " ") }, [key]]),
].filter(([, keys]) => keys.length).map(([kind, keys]) => new Chart(kind, keys));

if (!charts.length) element("p", byId("charts"), "No step has finished yet.", "note");
byId("axis").addEventListener("input", () => { view.zoom = null; });
byId("controls").addEventListener("input", drawAll);
addEventListener("resize", drawAll);
matchMedia("(prefers-color-scheme: dark)").addEventListener("change", drawAll);
drawAll();
