// Requests that were refused, failed or were given up.

import { get } from "./api.js";
import { card, clock, code, el, hint, link, offset, pages, ROWS, seconds, table } from "./draw.js";

export const isLive = true;
export const load = (_, options) => get("failures", { limit: ROWS, offset: offset(options) });
export const crumbs = () => [el("span", {}, "Failed requests")];
export const draw = ({ failures, total }) => [card("Failed requests", listed(failures), pages(total))];

export const listed = (failures) =>
  failures.length === 0 ? hint("No request has failed.") : table(
    ["Cause", "Conversation", ">Status", ">After", ">At", "Error"],
    failures.map((failure) => [
      code(failure.cause),
      failure.conversation && link("conversation", failure.conversation, failure.conversation),
      failure.status,
      seconds(failure.seconds),
      clock(failure.at),
      failure.message,
    ]),
  );
