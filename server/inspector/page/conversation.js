// One conversation: its turns, what its window holds, and its mask.

import { get } from "./api.js";
import {
  bar, card, choices, clock, code, columns, count, counted, el, figures, hint, legend, link, maskState, percent,
  seconds, svg, table,
} from "./draw.js";
import * as failures from "./failures.js";

const PARTS = {
  instructions: "Instructions",
  tools: "Tools",
  history: "Working memory",
  task_material: "Task material",
  free: "Free",
};

export const isLive = true;
export const crumbs = ({ id }) => [el("span", {}, id)];

// All of a conversation's requests may have failed, and then it has no turn.
export async function load(id, options) {
  const failed = await failures.load(id, options);
  const known = await get("conversations/", { id, brief: 1 }).catch((error) => {
    if (error.status !== 404 || !(failed.total || failed.q)) throw error;
  });
  return { id, known, failed, only: options.only };
}

export const draw = ({ known, failed, only }) => [
  known?.title && el("h1", {}, known.title),
  ...(failed.total || failed.q ? failures.draw(failed) : []),
  ...(known ? served(known, only) : []),
];

const served = ({ metrics, context, healthy, turns }, only) => [
  figures(
    ["Gained over vLLM", count(metrics.gained_tokens), `of ${count(metrics.prompt_tokens)} tokens`],
    ["Hit rate", percent(metrics.hit_rate), counted(metrics.turns, "turn")],
    ["Recomputed", count(metrics.recomputed_tokens), "tokens"],
    ["Window used", percent(context?.usage), context && `of ${count(context.window)} tokens`],
  ),
  context && columns(
    card("Composition", composition(context, healthy)),
    card("Usage and staleness", lines(turns.filter((turn) => turn.context))),
  ),
  card("Mask", maskState(turns.at(-1).mask)),
  card("Turns",
    el("p", { class: "actions" }, choices("only", { "": "All turns", misses: "Only misses" })),
    legend(["cached", "recomputed", "new"]),
    bars(turns, only === "misses" ? turns.filter((turn) => turn.miss) : turns)),
];

function bars(turns, shown) {
  const prompt = ({ tokens }) => ({ cached: tokens.cached, recomputed: tokens.recomputed, new: tokens.new });
  const size = ({ tokens }) => tokens.cached + tokens.new + tokens.recomputed;
  const longest = Math.max(...turns.map(size));
  return shown.length === 0 ? hint("No turn has missed.") : table(
    ["Turn", "Prompt", ">Tokens", ">First token", ">Tools", ">At", "Notes"],
    shown.map((turn) => [
      link("turn", turn.id, `Turn ${turn.number}`),
      bar(prompt(turn), longest),
      count(size(turn)),
      seconds(turn.first_token_s),
      `${turn.mask.allowed.length} of ${turn.mask.allowed.length + turn.mask.masked.length}`,
      clock(turn.at),
      notes(turn),
    ]),
  );
}

const notes = ({ miss, cut, hidden, changes }) => [
  miss && [code(miss.cause), " ", miss.where],
  cut && "cut",
  hidden.length > 0 && "hidden step",
  changes.some(({ kind }) => kind === "routed") && "on another backend",
].filter(Boolean).map((note, at) => [at > 0 && "; ", note]);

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
  const cuts = turns.map((turn, at) => turn.cut &&
    svg("line", { class: "cut", x1: x(at), x2: x(at), y1: top, y2: bottom }, svg("title", {}, `Turn ${turn.number}: cut`)));
  return [
    svg("svg", { viewBox: "0 0 520 172", role: "img", "aria-label": "Usage and staleness by turn" },
      grid, cuts, series,
      label(`turn ${turns[0].number}`, left, 168, "start"),
      label(`turn ${turns.at(-1).number}`, right, 168, "end")),
    legend(["usage", "staleness", ...(cuts.some(Boolean) ? ["cut"] : [])]),
    hint("Stale tokens are those that the last five replies didn't draw on."),
  ];
}
