// One turn: the window that the model saw, what the server changed in it, and where it missed.

import { get } from "./api.js";
import {
  bar, card, clock, code, columns, count, counted, el, figures, hint, legend, link, maskState, seconds, table,
} from "./draw.js";

const WAITS = { summary: "summary", steps: "hidden steps", queue: "queue", prefill: "prefill", other: "other" };

export const isLive = false;
export const load = (id) => get(`turns/${encodeURIComponent(id)}`);
export const crumbs = ({ conversation, number }) => [
  link("conversation", conversation, conversation),
  el("span", {}, `Turn ${number}`),
];

export const draw = (turn) => [
  el("p", { class: "actions" },
    turn.previous && link("turn", turn.previous, "Previous turn"),
    turn.next && link("turn", turn.next, "Next turn"),
    el("span", { class: "hint" }, `Ended at ${clock(turn.at)}. `,
      turn.hidden.length > 0 && ["A hidden step: it called ", code(turn.hidden.join(", ")), "."])),
  figures(
    ["Cached", count(turn.tokens.cached), "tokens"],
    ["New", count(turn.tokens.new), "tokens"],
    ["Recomputed", count(turn.tokens.recomputed), "tokens"],
    ["First token", seconds(turn.first_token_s), `${counted(turn.tokens.output, "token")} written`],
    ["Tokens a step", turn.tokens_a_step?.toFixed(2) ?? "–", "above 1 with speculation"],
  ),
  turn.wait && card("What the client waited for", wait(turn)),
  turn.miss && card("Miss", miss(turn)),
  columns(card("Changes", changes(turn.changes)), card("Mask", maskState(turn.mask))),
  card("Window", turn.window ? text(turn) : hint(whyNoText(turn))),
];

const whyNoText = ({ changes }) =>
  changes.some(({ kind }) => kind === "routed")
    ? "Another backend made this turn's prompt."
    : "The text of this turn is not kept, or not for this key.";

function wait({ wait, first_token_s }) {
  const parts = Object.keys(WAITS).filter((part) => wait[part] > 0);
  return [bar(wait, first_token_s, seconds), legend(parts, (part) => `${WAITS[part]} ${seconds(wait[part])}`)];
}

function miss({ miss, advice, window }) {
  const difference = window?.difference;
  return [
    el("p", {}, code(miss.cause), miss.where && [" at ", code(miss.where)], ` cost ${counted(miss.tokens, "token")}.`),
    miss.saved_by && el("p", {}, "Rewrites that are off would have saved it: ", code(miss.saved_by.join(", "))),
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
  const end = () => {
    pre.scrollTop = pre.scrollHeight;
    pre.scrollIntoView({ block: "end" });
  };
  const download = () => {
    const href = URL.createObjectURL(new Blob([pre.textContent], { type: "text/plain" }));
    el("a", { href, download: `${id}.txt` }).click();
    URL.revokeObjectURL(href);
  };
  return [
    el("p", { class: "actions" },
      el("button", { onclick: download }, "Download"),
      el("button", { onclick: end }, "Go to the end"),
      marks.length > 0 && el("button", { onclick: next }, "Next change")),
    pre,
  ];
}
