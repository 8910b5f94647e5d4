// The views' building blocks. A string always becomes a text node, so a prompt's markup stays text.

import { address, here, withOptions } from "./address.js";

export const ROWS = 50; // on a page

function filled(node, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (name === "style") Object.assign(node.style, value);
    else if (name.startsWith("on")) node.addEventListener(name.slice(2), value);
    else node.setAttribute(name, value);
  }
  for (const child of children.flat(Infinity)) if (child || child === 0) node.append(child);
  return node;
}

export const el = (tag, attributes = {}, ...children) => filled(document.createElement(tag), attributes, children);
export const svg = (tag, attributes = {}, ...children) =>
  filled(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);

export const count = (value) => value?.toLocaleString("en") ?? "–";
export const counted = (value, noun) => `${count(value)} ${noun}${value === 1 ? "" : "s"}`;
export const percent = (share) => (share == null ? "–" : `${(100 * share).toFixed(1)}%`);
export const seconds = (value) =>
  value == null ? "–" : value < 1 ? `${Math.round(1000 * value)} ms` : `${value.toFixed(1)} s`;
export function clock(time) {
  const date = new Date(1000 * time);
  return date.toDateString() === new Date().toDateString() ? date.toLocaleTimeString() : date.toLocaleString();
}

export const link = (view, id, text) => el("a", { href: address(view, id) }, text);
export const hint = (...words) => el("p", { class: "hint" }, words);
export const code = (text) => text && el("code", {}, text);
export const card = (title, ...content) => el("section", { "aria-label": title }, el("h2", {}, title), content);
export const columns = (...cards) => el("div", { class: "columns" }, cards);

export const figures = (...rows) =>
  el("dl", { class: "figures" }, rows.map(([name, value, more]) =>
    el("div", {}, el("dt", {}, name), el("dd", {}, value, more && el("small", {}, more)))));

// Links that set one option of the address. `labels` maps each value to its words.
export const choices = (name, labels) =>
  Object.entries(labels).map(([value, label]) => el("a", {
    href: withOptions({ [name]: value, page: "" }),
    "aria-current": (here().options[name] ?? "") === value,
  }, label));

export const search = (words, placeholder) =>
  el("input", { type: "search", name: "q", value: words ?? "", placeholder, "aria-label": "Search" });

export const offset = ({ page }) => ROWS * (Math.max(parseInt(page) || 1, 1) - 1);

export function pages(total) {
  const first = offset(here().options);
  const to = (start, words) => el("a", { href: withOptions({ page: start / ROWS + 1 }) }, words);
  return (total > ROWS || first > 0) && el("p", { class: "actions" },
    first > 0 && to(first - ROWS, "Previous page"),
    el("span", { class: "hint" }, `${count(Math.min(first + 1, total))}–${count(Math.min(first + ROWS, total))} of ${count(total)}`),
    first + ROWS < total && to(first + ROWS, "Next page"));
}

// A heading that begins with ">" is that of a column of numbers.
export function table(headings, rows) {
  const labels = headings.map((heading) => heading.replace(">", ""));
  const row = (tag, cells) => el("tr", {}, cells.map((cell, at) =>
    el(tag, { class: headings[at][0] === ">" ? "number" : "", "data-label": labels[at] }, cell)));
  const head = row("th", labels);
  return el("table", {}, el("thead", {}, head), el("tbody", {}, rows.map((cells) => row("td", cells))));
}

// `parts` maps each class to its amount.
export function bar(parts, whole, format = count) {
  const drawn = Object.entries(parts).filter(([, amount]) => amount > 0);
  const label = drawn.map(([name, amount]) => `${format(amount)} ${name}`).join(", ");
  return el("div", { class: "bar", role: "img", "aria-label": label, title: label },
    drawn.map(([name, amount]) => el("span", { class: name, style: { width: percent(amount / whole) } })));
}

export const legend = (names, describe = (name) => name) =>
  el("p", { class: "legend" }, names.map((name) => el("span", {}, el("i", { class: name }), describe(name))));

export function maskState({ mode, allowed, masked, states }) {
  const chips = (names, kind) => // an operator gets blank names
    names[0] ? names.map((name) => el("code", { class: kind }, name)) : counted(names.length, "tool");
  const rows = [
    ["Calls", { auto: "optional", required: "required", none: "forbidden" }[mode]],
    ...Object.entries(states).map(([machine, state]) => [`Machine ${machine}`, code(state)]),
    ["Allowed", chips(allowed, "allowed")],
    ["Masked", chips(masked, "masked")],
  ];
  return el("dl", { class: "facts" }, rows.map(([name, value]) => [el("dt", {}, name), el("dd", {}, value)]));
}
