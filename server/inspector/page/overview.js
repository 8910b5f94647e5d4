// The tenant's totals, the pool, the queue and the conversations.

import { address } from "./address.js";
import { get, ROOT } from "./api.js";
import {
  bar, card, choices, clock, code, columns, count, counted, el, figures, hint, legend, link, offset, pages, percent,
  ROWS, search, seconds, table,
} from "./draw.js";
import { listed } from "./failures.js";

const FAILURES = 3;
const ORDERS = { "": "Latest", recomputed: "Most recomputed", slowest: "Slowest", turns: "Most turns" };

export const isLive = true;
export const crumbs = ({ tenant, has_keys }) => (has_keys ? [el("span", {}, tenant)] : []);

export async function load(_, options) {
  const { q = "", sort } = options;
  const [totals, list, { failures }] = await Promise.all([
    get("overview"),
    get("conversations", { q, sort, limit: ROWS, offset: offset(options) }),
    get("failures", { limit: FAILURES }),
  ]);
  return { ...totals, ...list, failures, q };
}

export const draw = (data) => [
  data.tenants && card("Tenants", tenants(data)),
  figures(
    ["Gained over vLLM", count(data.gained_tokens), `tokens${worth(data.gain.seconds)}`],
    ["Hit rate", percent(data.hit_rate), counted(data.turns, "turn")],
    ["Recomputed", count(data.recomputed_tokens), "tokens"],
    ["First token", seconds(data.first_token_s.p50), `median; p95 ${seconds(data.first_token_s.p95)}`],
    ["Tokens a step", data.tokens_a_step?.toFixed(2) ?? "–", "above 1 with speculation"],
  ),
  card("The gain", gain(data.gain)),
  columns(card("Pool", pool(data.pool)), card("Waiting", waiting(data))),
  card("Causes of misses", misses(data.misses)),
  card("Failed requests", listed(data.failures),
    data.failed > FAILURES && el("p", {}, link("failures", "", "See more"), ` of ${count(data.failed)}`)),
  card("Conversations", data.turns === 0 && !data.q ? welcome(data) : conversations(data)),
];

const worth = (time) => (time ? `: about ${seconds(Math.abs(time))} ${time > 0 ? "less" : "more"} prefill` : "");

const gain = ({ planner, leases, tiers, more, estimated }) => [
  columns(
    table(["From", ">Tokens"], [["The planner", count(planner)], ["Leases", count(leases)], ["The tiers", count(tiers)]]),
    table(["Would add", ">At most"], [
      ...more.by_rewrites.slice(0, 3).map(({ rewrites, tokens }) => [["Turning on ", rewrites.join(", ")], count(tokens)]),
      ["A larger tier", count(more.by_a_larger_tier)],
    ]),
  ),
  hint(`Prompt tokens that stock vLLM would have computed, less ours. Estimated: ${estimated.join("; ")}.`),
];

const tenants = ({ tenants, tenant: shown }) => table(
  ["Tenant", ">Turns", ">Gained", ">Hit rate", ">Prompt tokens", ">Recomputed", ">Slowest first token", ">Failed"],
  tenants.map(({ tenant, ...own }) => [
    el("a", { href: address("", "", { tenant }), "aria-current": tenant === shown }, tenant),
    count(own.turns),
    count(own.gained_tokens),
    percent(own.hit_rate),
    count(own.prompt_tokens),
    count(own.recomputed_tokens),
    seconds(own.slowest_first_token_s),
    count(own.failed),
  ]),
);

const pool = (tokens) => [
  bar(tokens, tokens.running + tokens.leased + tokens.free),
  legend(Object.keys(tokens), (name) => `${name} ${count(tokens[name])}`),
  hint("Tokens of the whole server's cache. Free blocks stay cached until they are needed."),
];

const waiting = ({ waiting, generating }) => [
  waiting.length > 0 && table(
    ["Conversation", "Turn", ">Tokens", ">For"],
    waiting.slice(0, ROWS).map((run) => [
      run.continues ? link("conversation", run.conversation, run.conversation) : run.conversation,
      run.continues ? "continues" : "cold",
      count(run.tokens),
      seconds(run.seconds),
    ]),
  ),
  hint(`Waiting for a first token: ${count(waiting.length)}. Generating: ${count(generating)}.`),
];

const misses = (causes) =>
  causes.length === 0 ? hint("No turn has missed.") : table(
    ["Cause", ">Tokens", ">Turns", "Latest", "What to do"],
    causes.map((miss) => [
      code(miss.cause),
      count(miss.tokens),
      count(miss.turns),
      miss.turn ? link("turn", miss.turn, miss.where || "see the turn") : miss.where,
      miss.advice,
    ]),
  );

const welcome = ({ has_keys }) => [
  el("p", {}, "Nothing has been served yet. Point an agent at ", code(ROOT.href.slice(0, -1)), ", or try this:"),
  el("pre", { class: "example" },
    `curl ${ROOT}chat/completions -H 'Content-Type: application/json' \\\n`,
    has_keys && `  -H "Authorization: Bearer $KEY" \\\n`,
    `  -d '{"messages": [{"role": "user", "content": "Hello"}], "max_tokens": 30}'`),
];

const conversations = ({ conversations, total, q }) => [
  el("p", { class: "actions" },
    search(q, "Id or task"),
    choices("sort", ORDERS)),
  total === 0 ? hint("No conversation is found.") : table(
    ["Conversation", "Task", ">Turns", ">Failed", ">Hit rate", ">Recomputed", ">Slowest", ">Window used", ">Last turn"],
    conversations.map(({ id, title, metrics, context, updated, failed }) => [
      link("conversation", id, id),
      title,
      count(metrics.turns),
      failed > 0 && el("span", { class: "warning" }, count(failed)),
      percent(metrics.hit_rate),
      count(metrics.recomputed_tokens),
      seconds(metrics.slowest_first_token_s),
      percent(context?.usage),
      clock(updated),
    ]),
  ),
  pages(total),
];
