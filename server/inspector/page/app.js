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
let page; // the view and the id that are drawn
let visit = 0; // an answer that arrives for an earlier one is dropped
let timer;

function draw(view, data, name) {
  const isNew = name !== page;
  if (isNew) main.replaceChildren();
  patch(nav, view.crumbs(data));
  patch(main, view.draw(data).filter(Boolean));
  if (isNew) scrollTo(0, scrolls.get(name) ?? 0);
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
    if (!(isRefresh && getSelection().toString())) draw(view, data, `${name}/${id}`);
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
  history.replaceState(null, "", withOptions({ tenant: "" }));
  useKey(null);
});
main.addEventListener("input", ({ target }) => {
  history.replaceState(null, "", withOptions({ [target.name]: target.value, page: "" }));
  open();
});
history.scrollRestoration = "manual";
addEventListener("hashchange", open);
open();
