// One turn: the window that the model saw, what the server changed in it, and where it missed.

import { get } from "./api.js";
import { card, code, columns, count, el, figures, hint, link, maskState, seconds, table } from "./draw.js";


export const isLive = false;
export const load = (id) => get(`turns/${encodeURIComponent(id)}`);
export const crumbs = ({ conversation, number }) => [
  link("conversation", conversation, conversation),
  el("span", {}, `Turn ${number}`),
];

export const draw = (turn) => [
  figures(
    ["Cached", count(turn.tokens.cached), "tokens"],
    ["New", count(turn.tokens.new), "tokens"],
    ["Recomputed", count(turn.tokens.recomputed), "tokens"],
    ["First token", seconds(turn.first_token_s), `${count(turn.tokens.output)} tokens written`],
    ["Tokens a step", turn.tokens_a_step?.toFixed(2) ?? "–", "above 1 with speculation"],
  ),
  turn.miss && card("Miss", miss(turn)),
  columns(card("Changes", changes(turn.changes)), card("Mask", maskState(turn.mask))),
  card("Window", turn.window ? text(turn) : hint("The text of this turn is not kept.")),
];

function miss({ miss, advice, window }) {
  const difference = window?.difference;
  return [
    el("p", {}, code(miss.cause), miss.where && [" at ", code(miss.where)], ` cost ${count(miss.tokens)} tokens.`),
    difference && diff(difference),
    hint(difference && `The prompts part at token ${count(difference.token)}. `, advice),
  ];
}

function diff({ before, was, now, after }) {
  const side = (title, tag, text) =>
    el("pre", {}, el("b", {}, title), "…", before, text && el(tag, {}, text), after, "…");
  return el("div", { class: "difference" }, side("Before", "del", was), side("Now", "ins", now));
}

const changes = (listed) =>
  listed.length === 0
    ? hint("None: this is the prompt of the model's own template.")
    : table(["Kind", "Place"], listed.map(({ kind, where }) => [code(kind), where]));

function text({ id, window: { segments } }) {
  // A label is drawn by CSS, so that copying the window copies only what the model saw.
  const pre = el("pre", { class: "window", tabindex: 0 }, segments.map(({ text, change }) =>
    change ? el("mark", { "data-kind": change.kind, title: change.where }, text) : text));
  const marks = pre.querySelectorAll("mark");
  let shown = 0;
  const next = () => marks[shown++ % marks.length].scrollIntoView({ block: "center" });
  const download = () => {
    const href = URL.createObjectURL(new Blob([pre.textContent], { type: "text/plain" }));
    el("a", { href, download: `${id}.txt` }).click();
    URL.revokeObjectURL(href);
  };
  return [
    el("p", { class: "actions" },
      el("button", { onclick: download }, "Download"),
      marks.length > 0 && el("button", { onclick: next }, "Next change")),
    pre,
  ];
}
