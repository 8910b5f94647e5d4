// One conversation: its turns, what its window holds, and its mask.

import { get } from "./api.js";
import {
  bar, card, code, columns, count, el, figures, hint, legend, link, maskState, percent, seconds, svg, table,
} from "./draw.js";

const PARTS = {
  instructions: "Instructions",
  tools: "Tools",
  history: "Working memory",
  task_material: "Task material",
  free: "Free",
};

export const isLive = true;
export const load = (id) => get(`conversations/${encodeURIComponent(id)}?brief`);
export const crumbs = ({ id }) => [el("span", {}, id)];

export const draw = ({ title, metrics, context, healthy, turns }) => [
  title && el("h1", {}, title),
  figures(
    ["Hit rate", percent(metrics.hit_rate), `${count(metrics.turns)} turns`],
    ["Tokens saved", count(metrics.cached_tokens), `of ${count(metrics.prompt_tokens)}`],
    ["Recomputed", count(metrics.recomputed_tokens), "tokens"],
    ["Window used", percent(context?.usage), context && `of ${count(context.window)} tokens`],
  ),
  context && columns(
    card("Composition", composition(context, healthy)),
    card("Usage and staleness", lines(turns.filter((turn) => turn.context))),
  ),
  card("Mask", maskState(turns.at(-1).mask)),
  card("Turns", legend(["cached", "recomputed", "new"]), bars(turns)),
];

function bars(turns) {
  const prompt = ({ tokens }) => ({ cached: tokens.cached, recomputed: tokens.recomputed, new: tokens.new });
  const size = ({ tokens }) => tokens.cached + tokens.new + tokens.recomputed;
  const longest = Math.max(...turns.map(size));
  return table(
    ["Turn", "Prompt", ">Tokens", ">First token", ">Tools", "Miss"],
    turns.map((turn) => [
      link("turn", turn.id, `Turn ${turn.number}`),
      bar(prompt(turn), longest),
      count(size(turn)),
      seconds(turn.first_token_s),
      `${turn.mask.allowed.length} of ${turn.mask.allowed.length + turn.mask.masked.length}`,
      turn.miss && [code(turn.miss.cause), " ", turn.miss.where],
    ]),
  );
}

function composition({ composition, window, warnings }, healthy) {
  const rows = Object.entries(PARTS).map(([part, name]) => {
    const share = composition[part] / window;
    const [low, high] = healthy[part];
    const verdict = share < low ? "below" : share > high ? "above" : "within";
    const isBad = verdict === (part === "free" ? "below" : "above");
    const gauge = el("div", { class: "gauge" },
      el("span", { class: "range", style: { left: percent(low), width: percent(high - low) } }),
      el("span", { class: isBad ? "recomputed" : "cached", style: { width: percent(Math.min(share, 1)) } }));
    return [name, gauge, percent(share), `${Math.round(100 * low)}–${Math.round(100 * high)}%`, verdict];
  });
  return [
    table(["Part", "Share of the window", ">Now", ">Healthy", "Is"], rows),
    Object.values(warnings).map((warning) => el("p", { class: "warning" }, warning)),
  ];
}

function lines(turns) {
  const [left, right, top, bottom] = [42, 510, 10, 150];
  const x = (at) => left + (right - left) * (turns.length > 1 ? at / (turns.length - 1) : 0.5);
  const y = (share) => bottom - (bottom - top) * Math.min(share, 1);
  const label = (text, x, y, anchor) => svg("text", { x, y, "text-anchor": anchor }, text);
  const grid = [0, 0.5, 1].map((share) => [
    svg("line", { x1: left, x2: right, y1: y(share), y2: y(share) }),
    label(`${100 * share}%`, left - 8, y(share) + 4, "end"),
  ]);
  const series = ["usage", "staleness"].map((name) => svg("g", { class: name },
    svg("polyline", { points: turns.map((turn, at) => `${x(at)},${y(turn.context[name])}`).join(" ") }),
    turns.length <= 60 && turns.map((turn, at) =>
      svg("circle", { cx: x(at), cy: y(turn.context[name]), r: 3 },
        svg("title", {}, `Turn ${turn.number}: ${name} ${percent(turn.context[name])}`)))));
  return [
    svg("svg", { viewBox: "0 0 520 172", role: "img", "aria-label": "Usage and staleness by turn" },
      grid, series,
      label(`turn ${turns[0].number}`, left, 168, "start"),
      label(`turn ${turns.at(-1).number}`, right, 168, "end")),
    legend(["usage", "staleness"]),
    hint("Stale tokens are those that the last five replies didn't draw on."),
  ];
}
