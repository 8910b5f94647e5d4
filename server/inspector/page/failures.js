// Requests that were refused, failed or were given up.

import { get } from "./api.js";
import { card, clock, code, count, el, hint, link, offset, pages, ROWS, search, seconds, table } from "./draw.js";

export const isLive = true;
export const crumbs = () => [el("span", {}, "Failed requests")];

export async function load(conversation, options) {
  return { ...await get("failures", { conversation, q: options.q, limit: ROWS, offset: offset(options) }), q: options.q };
}

export const draw = ({ failures, total, q }) => [
  card("Failed requests",
    el("p", { class: "actions" }, search(q, "Cause, id or words")),
    q && total === 0 ? hint("No failure is found.") : listed(failures),
    pages(total)),
];

export const listed = (failures) =>
  failures.length === 0 ? hint("No request has failed.") : table(
    ["Cause", "Conversation", ">Status", ">After", ">At", "Error"],
    failures.map((failure) => [
      code(failure.cause),
      failure.conversation && link("conversation", failure.conversation, failure.conversation),
      failure.status,
      seconds(failure.seconds),
      clock(failure.at),
      [failure.message || "Its words are not kept.", spent(failure)],
    ]),
  );

function spent({ spent, miss }) {
  const parts = Object.entries(spent).filter(([, time]) => time >= 0.1).map(([part, time]) => `${part} ${seconds(time)}`);
  const lost = miss && [" It had ", count(miss.tokens), " tokens to compute again: ", code(miss.cause), " ", miss.where];
  return (parts.length > 0 || miss) && hint(parts.length > 0 && `Time: ${parts.join(", ")}.`, lost);
}
