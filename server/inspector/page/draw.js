// The views' building blocks. A string always becomes a text node, so a prompt's markup stays text.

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
export const percent = (share) => (share == null ? "–" : `${(100 * share).toFixed(1)}%`);
export const seconds = (value) =>
  value == null ? "–" : value < 1 ? `${Math.round(1000 * value)} ms` : `${value.toFixed(1)} s`;
export const clock = (time) => new Date(1000 * time).toLocaleTimeString();

export const link = (view, id, text) => el("a", { href: `#${view}/${encodeURIComponent(id)}` }, text);
export const hint = (...words) => el("p", { class: "hint" }, words);
export const code = (text) => text && el("code", {}, text);
export const card = (title, ...content) => el("section", { "aria-label": title }, el("h2", {}, title), content);
export const columns = (...cards) => el("div", { class: "columns" }, cards);

export const figures = (...rows) =>
  el("dl", { class: "figures" }, rows.map(([name, value, more]) =>
    el("div", {}, el("dt", {}, name), el("dd", {}, value, more && el("small", {}, more)))));

// A heading that begins with ">" is that of a column of numbers.
export function table(headings, rows) {
  const row = (tag, cells) =>
    el("tr", {}, cells.map((cell, at) => el(tag, headings[at][0] === ">" ? { class: "number" } : {}, cell)));
  const head = row("th", headings.map((heading) => heading.replace(">", "")));
  return el("table", {}, el("thead", {}, head), el("tbody", {}, rows.map((cells) => row("td", cells))));
}

// `parts` maps each class to its tokens.
export function bar(parts, whole) {
  const drawn = Object.entries(parts).filter(([, tokens]) => tokens > 0);
  const label = drawn.map(([name, tokens]) => `${count(tokens)} ${name}`).join(", ");
  return el("div", { class: "bar", role: "img", "aria-label": label, title: label },
    drawn.map(([name, tokens]) => el("span", { class: name, style: { width: percent(tokens / whole) } })));
}

export const legend = (names, describe = (name) => name) =>
  el("p", { class: "legend" }, names.map((name) => el("span", {}, el("i", { class: name }), describe(name))));

export function maskState({ mode, allowed, masked, states }) {
  const chips = (names, kind) => (names.length ? names.map((name) => el("code", { class: kind }, name)) : "none");
  const rows = [
    ["Calls", { auto: "optional", required: "required", none: "forbidden" }[mode]],
    ...Object.entries(states).map(([machine, state]) => [`Machine ${machine}`, code(state)]),
    ["Allowed", chips(allowed, "allowed")],
    ["Masked", chips(masked, "masked")],
  ];
  return el("dl", { class: "facts" }, rows.map(([name, value]) => [el("dt", {}, name), el("dd", {}, value)]));
}
