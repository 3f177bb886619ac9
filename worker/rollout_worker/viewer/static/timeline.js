// A line for each completion, with each turn and tool call drawn to one scale.

import { h } from "./dom.js";
import { count, duration, plural, score, signed, sum } from "./format.js";
import { badge, card, table } from "./widgets.js";

const KINDS = {
  blue: "Generation",
  amber: "Tool call",
  red: "Failed call",
  violet: "Environment",
  grey: "Other",
};
// What is left of a time after its known parts is drawn only if it is more than rounding.
const LEAST_REST = 0.01;

export function timeline(completions, shown, toggle) {
  const lines = completions.map(stepsOf);
  const longest = Math.max(...lines.map((steps) => sum(steps.map((step) => step.seconds)))) || 1;
  const rows = completions.map((completion, index) => [
    h(
      "label.row",
      h("input", { type: "checkbox", checked: shown.has(index), onchange: () => toggle(index) }),
      `#${index}`,
    ),
    score(completion.reward),
    signed(completion.advantage),
    badge(completion.stop_reason),
    count(sum(completion.turns.map((turn) => turn.tokens))),
    h(
      ".track",
      lines[index].map((step) => bar(step, longest)),
    ),
    duration(completion.total_duration_s),
  ]);
  const tones = new Set(lines.flat().map((step) => step.tone));
  const key = Object.entries(KINDS).map(
    ([tone, name]) => tones.has(tone) && h("span", h(`i.swatch.${tone}`), name),
  );
  const heads = ["Show", ["Reward", "figure"], ["Advantage", "figure"], "Stop reason", ["Tokens", "figure"]];
  const body = table([...heads, ["Turns and tool calls", "wide"], ["Time", "figure"]], rows);
  return card("Timeline", h(".key-line", key), h(".timeline", body));
}

/** The record holds durations, not clock times. A rollout's steps run one after another. */
function stepsOf({ turns, total_duration_s: total }) {
  const steps = turns.flatMap((turn, index) => {
    const calls = turn.tool_calls.map((call) => ({
      tone: call.failed ? "red" : "amber",
      seconds: call.duration_s,
      label: call.name,
    }));
    const rest = turn.tool_execution_duration_s - sum(calls.map((call) => call.seconds));
    const hasReply = turn.messages.some((message) => message.role === "user");
    return [
      {
        tone: "blue",
        seconds: turn.generation_duration_s,
        label: `Turn ${index + 1} · ${plural(turn.tokens, "token")}`,
      },
      ...calls,
      ...(hasReply || rest > LEAST_REST * total
        ? [{ tone: "violet", seconds: Math.max(0, rest), label: "Environment" }]
        : []),
    ];
  });
  const rest = total - sum(steps.map((step) => step.seconds));
  return rest > LEAST_REST * total ? [...steps, { tone: "grey", seconds: rest, label: "Other" }] : steps;
}

function bar({ tone, seconds, label }, longest) {
  const style = { "flex-basis": `${(100 * seconds) / longest}%` };
  return h(`.step.${tone}`, { style, title: `${label}: ${duration(seconds)}` }, h("span", label));
}
