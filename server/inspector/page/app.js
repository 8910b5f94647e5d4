// Shows the view that the address names, and keeps it fresh.

import { key } from "./api.js";
import * as conversation from "./conversation.js";
import * as overview from "./overview.js";
import * as turn from "./turn.js";

const REFRESH_MS = 2000;
const VIEWS = new Map(Object.entries({ conversation, turn }));
const [main, nav, form, problem, leave] = ["main", "nav", "form", "#problem", "#leave"].map((selector) =>
  document.querySelector(selector),
);

let visit = 0; // an answer that arrives for an earlier one is dropped
let timer;

async function show(own, shown) {
  const [name, id = ""] = location.hash.slice(1).split("/");
  const view = VIEWS.get(name) ?? overview;
  let failure;
  try {
    const data = await view.load(decodeURIComponent(id));
    if (own !== visit) return;
    const json = JSON.stringify(data);
    if (json !== shown && !(shown && getSelection().toString())) {
      nav.replaceChildren(...view.crumbs(data));
      main.replaceChildren(...view.draw(data).filter(Boolean));
      shown = json;
    }
  } catch (error) {
    if (own !== visit) return;
    failure = error;
  }
  const locked = failure?.status === 401;
  form.hidden = !locked;
  leave.hidden = locked || !key.get();
  problem.hidden = !failure || (locked && !key.get());
  problem.textContent = failure?.status ? failure.message : `The server can't be read: ${failure?.message}`;
  if (locked) {
    main.replaceChildren();
    form.elements.key.focus();
  } else if (view.isLive) {
    timer = setTimeout(show, REFRESH_MS, own, shown);
  }
}

function open() {
  clearTimeout(timer);
  nav.replaceChildren();
  main.replaceChildren();
  show(++visit);
}

form.addEventListener("submit", (event) => {
  event.preventDefault();
  key.set(form.elements.key.value.trim());
  form.reset();
  open();
});
leave.addEventListener("click", () => {
  key.set(null);
  open();
});
addEventListener("hashchange", open);
open();
