// Shows the view that the address names, and keeps it fresh.

import { address, here, withOptions } from "./address.js";
import { key } from "./api.js";
import * as conversation from "./conversation.js";
import * as failures from "./failures.js";
import * as overview from "./overview.js";
import { patch } from "./patch.js";
import * as turn from "./turn.js";

const REFRESH_MS = 2000;
const VIEWS = new Map(Object.entries({ conversation, failures, turn }));
const [main, nav, form, problem, leave, home] = ["main", "nav", "form", "#problem", "#leave", ".brand"].map(
  (selector) => document.querySelector(selector),
);

const scrolls = new Map(); // by page, for the way back
let page; // the view, the id and the page of its list that are drawn
let visit = 0; // an answer that arrives for an earlier one is dropped
let timer;
let isGoingBack = false; // to an entry of the history that has been shown before

function draw(view, data, name) {
  const isTyping = document.activeElement.matches("main input");
  const isNew = name !== page && !isTyping;
  if (isNew) main.replaceChildren();
  patch(nav, view.crumbs(data));
  patch(main, view.draw(data).filter(Boolean));
  if (isNew) scrollTo(0, isGoingBack ? scrolls.get(name) ?? 0 : 0);
  for (const box of main.querySelectorAll("input:not(:focus)")) box.value = here().options[box.name] ?? "";
  page = name;
}

function clear() {
  page = undefined;
  nav.replaceChildren();
  main.replaceChildren();
}

async function show(own, isRefresh) {
  let view, failure;
  try {
    const { view: name, id, options } = here();
    view = VIEWS.get(name) ?? overview;
    const data = await view.load(id, options);
    if (own !== visit) return;
    home.href = address("");
    if (!(isRefresh && getSelection().toString())) draw(view, data, `${name}/${id}/${options.page ?? ""}`);
  } catch (error) {
    if (own !== visit) return;
    failure = error;
    clear();
  }
  const locked = failure?.status === 401;
  form.hidden = !locked;
  leave.hidden = locked || !key.get();
  problem.hidden = !failure || (locked && !key.get());
  problem.textContent = failure?.status ? failure.message : `The server can't be read: ${failure?.message}`;
  if (locked) form.elements.key.focus();
  else if (view?.isLive) timer = setTimeout(show, REFRESH_MS, own, !failure);
}

function open() {
  clearTimeout(timer);
  if (page) scrolls.set(page, scrollY);
  show(++visit, false);
}

function useKey(value) {
  key.set(value);
  clear();
  open();
}

form.addEventListener("submit", (event) => {
  event.preventDefault();
  useKey(form.elements.key.value.trim());
  form.reset();
});
leave.addEventListener("click", () => {
  history.replaceState("shown", "", withOptions({ tenant: "" }));
  useKey(null);
});
main.addEventListener("input", ({ target }) => {
  history.replaceState("shown", "", withOptions({ [target.name]: target.value, page: "" }));
  open();
});
history.scrollRestoration = "manual";
addEventListener("hashchange", () => {
  isGoingBack = history.state === "shown";
  history.replaceState("shown", "");
  document.activeElement.blur();
  open();
});
history.replaceState("shown", "");
open();
