// The page of one group: its timeline, and its completions side by side.

import { href, noteInAddress } from "./address.js";
import { ask } from "./api.js";
import { fill, h } from "./dom.js";
import { count, duration, number, plural, score, signed, sum, title, versions } from "./format.js";
import { timeline } from "./timeline.js";
import { tokenLegend, tokenView } from "./tokens.js";
import { completionTranscript, transcript } from "./transcript.js";
import { badge, card, empty, folded, json, notice, switcher, tile } from "./widgets.js";

const VIEWS = ["transcript", "tokens"];
const SHOWN_AT_FIRST = 4;

export async function showGroup({ main, parameters, signal }) {
  const group = await ask("group", { key: parameters.key }, signal);
  fill(
    main,
    h(
      "header.heading",
      h("a", { href: href("groups") }, "Groups"),
      h("h1", group.task_id ?? group.group_id),
      badge(group.status),
      group.task_id != null && h("span.id.note", group.group_id),
    ),
    group.reason &&
      notice(group.status === "failed" ? "red" : "amber", `${title(group.status)}: ${group.reason}.`),
    group.completions.length > 0 && figures(group),
    prompt(group),
    group.completions.length
      ? completions(group, parameters, signal)
      : card("Completions", null, empty(`There is none to show: the group is ${group.status}.`)),
  );
}

function figures({ completions, metrics }) {
  const turns = completions.flatMap((completion) => completion.turns);
  const used = [...new Set(turns.flatMap((turn) => turn.policy_spans.map((span) => span.version)))];
  const calls = turns.flatMap((turn) => turn.tool_calls);
  const scored = completions.filter((completion) => completion.reward != null).length;
  const seconds = (name) => duration(metrics[name] == null ? null : metrics[name] / 1000);
  return h(
    ".tiles.small",
    tile(
      "Mean reward",
      score(metrics.reward_mean),
      `std ${score(metrics.reward_std)}, ${scored} of ${completions.length} scored`,
    ),
    tile(
      "Tokens",
      count(sum(turns.map((turn) => turn.tokens))),
      `${number(metrics.generation_tok_per_s)} a second`,
    ),
    tile(
      "Turns",
      count(turns.length),
      `${plural(calls.length, "tool call")}, ${calls.filter((call) => call.failed).length} failed`,
    ),
    tile("Time", seconds("generation_time_ms"), `then ${seconds("scoring_time_ms")} of scoring`),
    tile(
      "Policy",
      used.length ? versions(Math.min(...used), Math.max(...used)) : versions(),
      used.length > 1 ? "the weights changed meanwhile" : used.length > 0 && "one set of weights",
    ),
  );
}

function prompt({ prompt, data, sampling, tools, environment, metrics }) {
  const notes = [tools.length && `tools: ${tools.join(", ")}`, environment && `environment: ${environment}`];
  return card(
    "Prompt",
    notes.filter(Boolean).join(" · "),
    transcript(prompt),
    h(
      ".folds",
      Object.entries({ Data: data, Sampling: sampling, Metrics: metrics }).map(([name, value]) =>
        folded(name, () => json(value)),
      ),
    ),
  );
}

function completions(group, parameters, signal) {
  const asked = parameters.show
    ?.split(",")
    .map(Number)
    .filter((index) => group.completions[index]);
  const shown = new Set(asked?.length ? asked : extremes(group.completions));
  let view = VIEWS.includes(parameters.view) ? parameters.view : VIEWS[0];
  const [legend, side] = [h(".contents"), h(".side-by-side")];
  const built = new Map();

  function draw() {
    const columns = [...shown]
      .toSorted((a, b) => a - b)
      .map((index) => {
        const name = `${view} ${index}`;
        if (!built.has(name)) {
          const body =
            view === "tokens"
              ? tokenView(parameters.key, index, signal)
              : completionTranscript(group.completions[index]);
          built.set(name, column(group.completions[index], index, body));
        }
        return built.get(name);
      });
    fill(legend, view === "tokens" && tokenLegend());
    fill(side, columns.length ? columns : empty("Tick a completion in the timeline to see it here."));
  }

  function toggle(index) {
    if (!shown.delete(index)) shown.add(index);
    noteInAddress({ show: [...shown].join(",") });
    draw();
  }

  function choose(name) {
    view = name;
    noteInAddress({ view });
    draw();
  }

  draw();
  return [
    timeline(group.completions, shown, toggle),
    h(".toolbar", h("h2", "Side by side"), switcher(VIEWS, view, choose), legend),
    side,
  ];
}

/** The best and the worst, since a group teaches the difference between them. Unscored counts as worst. */
function extremes(completions) {
  const rank = (index) => completions[index].reward ?? -Number.MAX_VALUE;
  const ranked = [...completions.keys()].toSorted((a, b) => rank(b) - rank(a));
  return [...ranked.slice(0, SHOWN_AT_FIRST / 2), ...ranked.slice(-SHOWN_AT_FIRST / 2)];
}

function column(completion, index, body) {
  const { reward, advantage, rewards, reward_errors: errors, normalized_rewards: normalized } = completion;
  const part = ([name, value]) =>
    h(
      "span",
      name,
      " ",
      h("b", number(value)),
      Object.hasOwn(normalized, name) && ` → ${number(normalized[name])}`,
    );
  const extras = completion.disagreement == null ? [] : [["disagreement", completion.disagreement]];
  const failures = Object.entries(errors).filter(([, error]) => !completion.error?.includes(error));
  return h(
    "article.card.completion",
    h(
      "header",
      h("h3", `#${index}`),
      badge(completion.stop_reason),
      h("strong", { title: "Reward" }, reward == null ? "unscored" : score(reward)),
      advantage != null &&
        h(
          "span",
          { title: "Advantage" },
          badge(signed(advantage), advantage > 0 ? "green" : advantage < 0 ? "red" : "grey"),
        ),
    ),
    h(".parts", [...Object.entries(rewards), ...extras, ...Object.entries(completion.metrics)].map(part)),
    completion.error && notice("red", completion.error),
    failures.map(([name, error]) => notice("amber", `${name}: ${error}`)),
    body,
  );
}
