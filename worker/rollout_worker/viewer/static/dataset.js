// The Dataset page, a file's rows under its aggregates, and the page of one row.

import { href, noteInAddress } from "./address.js";
import { aggregatesView } from "./aggregates.js";
import { ask, askUntil } from "./api.js";
import { fill, h } from "./dom.js";
import { count, number } from "./format.js";
import { transcript } from "./transcript.js";
import { card, empty, folded, json, linkedRow, longText, pager, progressNotices, table } from "./widgets.js";

const AGGREGATES_MS = 700;
const MAX_COLUMNS = 6;
const OPEN_FIELD_CHARS = 400;

export async function showDataset({ main, about, parameters, signal, fail }) {
  const dataset = parameters.dataset ?? about.datasets[0];
  const [working, rows] = [h(".contents"), h("section.card.flush.rows", empty("Loading…"))];
  const aggregates = aggregatesView();
  let loading = new AbortController();

  function loadRows(offset) {
    noteInAddress({ offset: offset || null });
    loading.abort();
    loading = new AbortController();
    const current = AbortSignal.any([signal, loading.signal]);
    const show = (page) =>
      fill(
        rows,
        h("header", h("h2", "Rows")),
        progressNotices(page.progress, "Counting the rows"),
        page.rows.length
          ? rowTable(dataset, offset, page.rows)
          : page.progress.is_done && empty("There is no row here."),
        pager(offset, page.page_rows, page.progress.read, loadRows),
      );
    askUntil("rows", { dataset, offset }, current, (page) => page.progress.is_done, show).catch(
      (error) => current.aborted || fail(error),
    );
  }

  const link = (name) =>
    h("a", { href: href("dataset", { dataset: name }), "aria-current": name === dataset && "page" }, name);
  const choices = about.datasets.length > 1 && h(".switcher", about.datasets.map(link));
  fill(main, h("header.heading", h("h1", dataset), choices), working, aggregates.element, rows);
  loadRows(Number(parameters.offset) || 0);
  const show = (report) => {
    const what = `These aggregates are of ${count(report.aggregates.examples)} rows. Reading all`;
    fill(working, progressNotices(report, what));
    aggregates.show(report.aggregates);
  };
  await askUntil("aggregates", { dataset }, signal, (report) => report.is_done, show, AGGREGATES_MS);
}

function rowTable(dataset, offset, rows) {
  const names = [...new Set(rows.flatMap((row) => row.cells ?? []).map(([name]) => name))].slice(
    0,
    MAX_COLUMNS,
  );
  const hasPrompts = rows.some((row) => row.prompt || row.problem);
  const isFigure = (name) => rows.every((row) => typeof new Map(row.cells).get(name) !== "string");
  const heads = names.map((name) => [name, isFigure(name) ? "figure" : "clipped"]);
  const lines = rows.map((row, index) => {
    const target = href("row", { dataset, offset: offset + index });
    const cells = new Map(row.cells);
    const start = row.problem ? h("span.problem", { title: row.problem }, row.problem) : row.prompt;
    const values = names.map((name) => cellText(cells.get(name)));
    return linkedRow(target, [h("a", { href: target }, count(offset + index + 1)), start, ...values]);
  });
  return table([["Row", "figure"], hasPrompts ? ["Prompt", "wide"] : "", ...heads], lines);
}

function cellText(value) {
  return typeof value === "number" && !Number.isInteger(value) ? number(value) : String(value ?? "");
}

export async function showRow({ main, about, parameters, signal }) {
  const [dataset, offset] = [parameters.dataset ?? about.datasets[0], Number(parameters.offset) || 0];
  const {
    row,
    conversation,
    is_last: isLast,
    page_offset: pageOffset,
  } = await ask("row", { dataset, offset }, signal);
  const step = (label, to) => h("a.button", { href: href("row", { dataset, offset: to }) }, label);
  const isGroup = about.has_groups && dataset === about.datasets[0] && Array.isArray(row.completions);
  const key = about.groups_are_keyed_by === "position" ? offset + 1 : row.group_id;
  fill(
    main,
    h(
      "header.heading",
      h("a", { href: href("dataset", { dataset, offset: pageOffset || null }) }, dataset),
      h("h1", `Row ${count(offset + 1)}`),
      h(
        ".row.end",
        isGroup && h("a.button.primary", { href: href("group", { key }) }, "Open the group"),
        offset > 0 && step("Previous", offset - 1),
        !isLast && step("Next", offset + 1),
      ),
    ),
    h(
      ".grid.top",
      conversation.length > 0 && card("Conversation", null, transcript(conversation)),
      card("Fields", null, h("dl.fields", Object.entries(row).map(field))),
    ),
  );
}

function field([name, value]) {
  const text = JSON.stringify(value);
  const size = () =>
    Array.isArray(value) ? `a list of ${count(value.length)}` : `${count(Object.keys(value).length)} keys`;
  const isShort = text.length <= OPEN_FIELD_CHARS;
  const shown =
    typeof value === "string"
      ? longText(value)
      : isShort
        ? longText(text, "code")
        : folded(size(), () => json(value));
  return [h("dt", name), h("dd", shown)];
}
