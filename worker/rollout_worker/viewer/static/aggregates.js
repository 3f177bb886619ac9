// A dataset's aggregates: what `rollout-worker stats` prints.

import { columns, histogram } from "./charts.js";
import { fill, h } from "./dom.js";
import { compact, count, number, percent, plural } from "./format.js";
import { badge, card, empty, notice, table, tile } from "./widgets.js";

const REQUEST_FIGURES = {
  tools: "Tools offered",
  turns: "Turns in the prompt",
  words: "Words in the request",
  temperature: "Temperature",
};
const MAX_SHOWN_KEYS = 300;
const HEADS = [
  ["Key", "wide"],
  "Type",
  ...["Count", "Unique", "Mean", "Std", "Min", "Max"].map((heading) => [heading, "figure"]),
  "Histogram",
];

/** `show` can be called again with newer figures, and keeps what has been typed into the filter. */
export function aggregatesView() {
  const [summary, passes, keys] = [h(".contents"), h(".contents"), h(".keys")];
  const filter = h("input", {
    type: "search",
    placeholder: "Find a key",
    "aria-label": "Find a key",
    oninput: drawKeys,
  });
  let [current, drawn] = [{ keys: {} }, ""];

  function drawKeys() {
    const wanted = filter.value.trim().toLowerCase();
    const found = Object.entries(current.keys)
      .filter(([name]) => name.toLowerCase().includes(wanted))
      .toSorted((a, b) => rank(a) - rank(b));
    fill(
      keys,
      found.length ? table(HEADS, found.slice(0, MAX_SHOWN_KEYS).map(keyRow)) : empty("No key."),
      found.length > MAX_SHOWN_KEYS &&
        empty(`And ${count(found.length - MAX_SHOWN_KEYS)} more; type to find one.`),
    );
  }

  function show(aggregates) {
    if (drawn === JSON.stringify(aggregates)) return;
    [current, drawn] = [aggregates, JSON.stringify(aggregates)];
    fill(
      summary,
      h(
        ".tiles.small",
        tile("Examples", count(current.examples), plural(Object.keys(current.keys).length, "key")),
        requestTiles(current.requests),
      ),
      current.has_pooled_keys &&
        notice("grey", "There are too many keys to list: those that end in * stand for the rest."),
    );
    fill(passes, passAtK(current.pass_at_k));
    drawKeys();
  }

  const keyCard = h("section.card.flush", h("header", h("h2", "Keys"), filter), keys);
  return { element: [summary, h(".aggregates", keyCard, passes)], show };
}

/** Rewards come first, then the shallowest keys, and last those that never hold a value. */
function rank([name, { numbers, strings }]) {
  if (!numbers && !strings) return Number.MAX_SAFE_INTEGER;
  return numbers && /(^|\.)rewards?($|\.)/.test(name) ? 0 : name.split(".").length;
}

function requestTiles(requests) {
  return Object.entries(REQUEST_FIGURES).map(([name, label]) => {
    const figures = requests[name];
    if (!figures) return tile(label, number(null), "not in these rows");
    const range = `mean; ${number(figures.min)} to ${number(figures.max)}, std ${number(figures.std)}`;
    return tile(
      label,
      number(figures.mean),
      figures.min === figures.max ? `the same in ${plural(figures.count, "row")}` : range,
    );
  });
}

function passAtK(passes) {
  if (!passes?.values.length) return null;
  const isPartial = (tasks) => tasks < passes.values[0].tasks;
  const bars = passes.values.map(({ k, pass, tasks }) => ({
    label: `@${k}`,
    value: pass,
    tone: isPartial(tasks) ? "grey" : "green",
    hint: `over ${plural(tasks, "task")}`,
  }));
  const about = passes.is_estimate ? "about " : "";
  const counts = `${about}${plural(passes.tasks, "task")}, ${plural(passes.scored, "scored rollout")}`;
  return card(
    "pass@k",
    null,
    columns(bars, percent),
    h("p.note", counts, passes.unscored > 0 && `, ${count(passes.unscored)} unscored`),
    isPartial(passes.values.at(-1).tasks) && h("p.note", "Grey: only the tasks with that many scored rollouts"),
  );
}

function keyRow([name, { types, item_types: itemTypes, is_mixed: isMixed, numbers, strings }]) {
  const named = (counts) =>
    Object.keys(counts)
      .filter((type) => type !== "null")
      .join(", ") || "null";
  const type = named(types).replace(
    "list",
    Object.keys(itemTypes).length ? `list of ${named(itemTypes)}` : "list",
  );
  const counts = Object.entries(types)
    .map(([kind, size]) => `${count(size)} ${kind}`)
    .join(", ");
  return [
    h("span.id", { title: name }, name),
    h("span.note", { title: counts }, isMixed ? badge(`mixed: ${type}`, "amber") : type),
    count((numbers?.count ?? 0) + (strings?.count ?? 0)),
    strings && `${strings.is_estimate ? "≈" : ""}${count(strings.unique)}`,
    ...["mean", "std", "min", "max"].map((figure) => numbers && compact(numbers[figure])),
    numbers && histogram(numbers.histogram),
  ];
}
