// A chart of lines or bands in SVG, under the latest value of each.

import { html, setText, svg } from "./dom.js";
import { formatCompact, formatDuration, formatDurationRange, formatPercent } from "./format.js";
import { HISTORY_SECONDS } from "./history.js";

const MARGIN = { top: 8, right: 6, bottom: 20, left: 48 };
const NARROW = 150; // pixels; three time labels would not fit under a narrower plot
const SPANS = [60, 120, 240, HISTORY_SECONDS]; // seconds; the time axis widens as the history grows

export const RATE = {
  format: formatCompact,
  tick: formatCompact,
  minAxisTop: 10,
  extent: (rate) => rate,
  draw: line,
};
export const SHARE = { ...RATE, format: formatPercent, tick: formatPercent, minAxisTop: 1 };
// A latency is known only as the [low, high] of a histogram's bucket. The last has no upper edge.
export const LATENCY = {
  format: formatDurationRange,
  tick: (seconds) => (seconds ? formatDuration(seconds) : "0"),
  minAxisTop: 0.002,
  extent: ([low, high]) => (high === Infinity ? 2 * low : high),
  draw: band,
};

/** The next round number whose half is round too. */
function roundUp(value) {
  const power = 10 ** Math.floor(Math.log10(value));
  return power * [1, 2, 3, 4, 6, 8, 10].find((step) => step * power >= value * (1 - 1e-9));
}

function formatAge(seconds) {
  if (seconds === 0) return "now";
  return seconds % 60 ? `−${seconds} s` : `−${seconds / 60} min`;
}

/** The stretches between gaps, each a list of [x, value]. */
function stretches(points, key, x) {
  const found = [[]];
  for (const point of points) {
    if (point[key] == null) found.push([]);
    else found.at(-1).push([x(point.time).toFixed(1), point[key]]);
  }
  return found.filter((stretch) => stretch.length);
}

function line(stretch, y) {
  const places = stretch.map(([x, value]) => `${x} ${y(value)}`);
  return `M${places.join("L")}h0`; // h0 shows a lone point as a dot
}

/** Out along the upper edges and back along the lower, in steps: a slope would invent values. */
function band(stretch, y) {
  const upper = stretch.map(([x, [, high]]) => `V${y(high)}H${x}`);
  const lower = stretch.map(([x, [low]]) => `H${x}V${y(low)}`).reverse();
  const [x, [low]] = stretch[0];
  return `M${x} ${y(low)}${upper.join("")}${lower.join("")}Z`;
}

export class Chart {
  #scale;
  #lines;
  #plot;
  #points = [];

  /** `labels` maps a field of the history's points to the words after its latest value. */
  constructor(card, scale, labels) {
    this.#scale = scale;
    this.#lines = Object.entries(labels).map(([key, label], index) => {
      const value = html("b", key, "–");
      return { key, value, figure: html("span", `key line-${index}`, value, ` ${label}`) };
    });
    const title = card.querySelector("h2").textContent;
    this.#plot = svg("svg", { role: "img", "aria-label": `${title} over time` });
    const frame = html("div", "plot", this.#plot);
    card.append(html("p", "figures", ...this.#lines.map((line) => line.figure)), frame);
    new ResizeObserver(() => this.#draw()).observe(frame);
  }

  show(points) {
    this.#points = points;
    for (const { key, value } of this.#lines) {
      const latest = points.at(-1)[key];
      setText(value, latest == null ? "–" : this.#scale.format(latest));
    }
    this.#draw();
  }

  #draw() {
    const points = this.#points;
    const { width, height } = this.#plot.getBoundingClientRect();
    const [left, right, floor] = [MARGIN.left, width - MARGIN.right, height - MARGIN.bottom];
    const now = points.at(-1)?.time ?? 0;
    const age = now - (points[0]?.time ?? 0);
    const span = SPANS.find((seconds) => seconds >= age) ?? HISTORY_SECONDS;
    const { minAxisTop, extent, draw } = this.#scale;
    const values = this.#lines.flatMap(({ key }) => points.map((point) => point[key]));
    const top = roundUp(Math.max(minAxisTop, ...values.filter(Boolean).map(extent)));
    const x = (time) => right - ((right - left) * (now - time)) / span;
    const y = (value) => floor - (floor - MARGIN.top) * Math.min(value / top, 1);
    const path = (key) => stretches(points, key, x).map((stretch) => draw(stretch, y));
    const middleAge = right - left < NARROW ? "" : formatAge(span / 2);
    const label = (text, x, y, anchor) => svg("text", { x, y, "text-anchor": anchor }, text);

    this.#plot.replaceChildren(
      ...[0, top / 2, top].flatMap((value) => [
        svg("line", { x1: left, x2: right, y1: y(value), y2: y(value) }),
        label(this.#scale.tick(value), left - 6, y(value) + 4, "end"),
      ]),
      label(formatAge(span), left, height - 3, "start"),
      label(middleAge, (left + right) / 2, height - 3, "middle"),
      label(formatAge(0), right, height - 3, "end"),
      ...this.#lines.map(({ key }, index) =>
        svg("path", { class: `line-${index} ${draw.name}`, d: path(key).join("") }),
      ),
    );
  }
}
