// Charts, in SVG and plain boxes, so that they follow the theme and the width of their card.

import { h, svg } from "./dom.js";
import { compact, count, number, percent, sum } from "./format.js";
import { empty } from "./widgets.js";

/** Points are `{ x, y }`, with `low` and `high` for a band around the line. */
export function lineChart(points, { tone, xLabel, fromZero = false, whenEmpty }) {
  if (points.length < 2) return h(".line-chart.vacant", empty(whenEmpty));
  const values = points.flatMap(({ y, low, high }) => [y, low ?? y, high ?? y]);
  const ticks = roundTicks(Math.min(...values, fromZero ? 0 : Infinity), Math.max(...values));
  const [first, last] = [points[0].x, points.at(-1).x];
  const across = (x) => (100 * (x - first)) / (last - first);
  const down = (y) => (100 * (ticks.at(-1) - y)) / (ticks.at(-1) - ticks[0]);
  const path = (list, pick) => list.map((point) => `${across(point.x)},${down(pick(point))}`).join(" ");
  const upper = path(points, (point) => point.high ?? point.y);
  const lower = path(points.toReversed(), (point) => point.low ?? ticks[0]);
  const marks = points.map(({ x, y }) =>
    h(
      ".mark",
      { style: { left: `${across(x)}%`, width: `${100 / (points.length - 1)}%`, "--down": `${down(y)}%` } },
      h("span", h("b", number(y)), ` ${xLabel(x)}`),
    ),
  );
  return h(
    `.line-chart.${tone}`,
    h(
      ".plot",
      ticks.map((tick) => h(".tick", { style: { top: `${down(tick)}%` } }, h("span", compact(tick)))),
      svg(
        "svg",
        { viewBox: "0 0 100 100", preserveAspectRatio: "none", "aria-hidden": "true" },
        svg("polygon", { points: `${upper} ${lower}` }),
        svg("polyline", { points: path(points, (point) => point.y) }),
      ),
      marks,
    ),
    h(".axis", h("span", xLabel(first)), h("span", xLabel(last))),
  );
}

/** Parts of a whole, each `{ label, value, tone }`, as one bar above its legend. Null is "not known". */
export function shares(parts, format, whenEmpty) {
  const total = sum(parts.map((part) => part.value));
  if (!total) return empty(whenEmpty);
  const known = parts.filter((part) => part.value != null);
  const piece = ({ label, value, tone }) =>
    value > 0 &&
    h(`.${tone}`, { style: { "flex-grow": value / total }, title: `${label}: ${format(value)}` });
  const line = ({ label, value, tone, note, href }) =>
    h(
      value ? "li" : "li.nothing",
      h(`i.swatch.${tone}`),
      h("span.name", href ? h("a", { href }, label) : label, note && h("span.note", note)),
      h("span", format(value)),
      h("b", percent(value / total)),
    );
  return [h(".stack", known.map(piece)), h("ul.legend", known.map(line))];
}

/** Upright bars, each `{ label, value, tone, hint }`. */
export function columns(bars, format = count) {
  const tallest = Math.max(...bars.map((bar) => bar.value)) || 1;
  const column = ({ label, value, tone = "blue", hint }) =>
    h(
      ".column",
      { title: hint },
      h(
        ".room",
        h("b", format(value)),
        h(`.bar.${tone}`, { style: { height: `${(78 * value) / tallest}%` } }),
      ),
      h("span", label),
    );
  return h(".columns", bars.map(column));
}

export function histogram(bins) {
  const tallest = Math.max(...bins.map((bin) => bin.count));
  const bar = ({ low, high, count: size }) => {
    const range = low === high ? String(low) : `${number(low)} to ${number(high)}`;
    const height = size ? `max(2px, ${(100 * size) / tallest}%)` : "0";
    return h("span", { title: `${range}: ${count(size)}` }, h("i", { style: { height } }));
  };
  return h(".histogram", bins.map(bar));
}

function roundTicks(low, high) {
  const span = high - low > 1e-9 * Math.abs(high) ? high - low : Math.abs(high) || 1;
  const power = 10 ** Math.floor(Math.log10(span / 4));
  const step = power * [1, 2, 5, 10].find((factor) => factor * power >= span / 4);
  const first = Math.floor(low / step);
  const last = Math.max(Math.ceil(high / step), first + 1);
  return Array.from({ length: last - first + 1 }, (_, index) => (first + index) * step);
}
