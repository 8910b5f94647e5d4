// The tenant's totals, the pool, the queue and the conversations.

import { get } from "./api.js";
import {
  bar, card, clock, code, columns, count, figures, hint, legend, link, percent, seconds, table,
} from "./draw.js";

const MOST_ROWS = 200;

export const isLive = true;
export const crumbs = () => [];

export async function load() {
  const [totals, list] = await Promise.all([get("overview"), get(`conversations?limit=${MOST_ROWS}`)]);
  return { ...totals, ...list };
}

export const draw = (data) => [
  figures(
    ["Hit rate", percent(data.hit_rate), `${count(data.turns)} turns`],
    ["Tokens saved", count(data.cached_tokens), `of ${count(data.prompt_tokens)}`],
    ["Recomputed", count(data.recomputed_tokens), "tokens"],
    ["First token", seconds(data.first_token_s.p50), `median; p95 ${seconds(data.first_token_s.p95)}`],
    ["Tokens a step", data.tokens_a_step?.toFixed(2) ?? "–", "above 1 with speculation"],
  ),
  columns(card("Pool", pool(data.pool)), card("Waiting", waiting(data))),
  card("Causes of misses", misses(data.misses)),
  card("Conversations", conversations(data)),
];

const pool = (tokens) => [
  bar(tokens, tokens.running + tokens.leased + tokens.free),
  legend(Object.keys(tokens), (name) => `${name} ${count(tokens[name])}`),
  hint("Tokens of the whole server's cache. Free blocks stay cached until they are needed."),
];

const waiting = ({ waiting, generating }) => [
  waiting.length > 0 && table(
    ["Conversation", "Turn", ">Tokens", ">For"],
    waiting.slice(0, MOST_ROWS).map((run) => [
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

const conversations = ({ conversations, total }) =>
  total === 0 ? hint("Nothing has been served yet. Point an agent at this server, and it appears here.") : [
    table(
      ["Conversation", "Task", ">Turns", ">Hit rate", ">Recomputed", ">Window used", ">Last turn"],
      conversations.map(({ id, title, metrics, context, updated }) => [
        link("conversation", id, id),
        title,
        count(metrics.turns),
        percent(metrics.hit_rate),
        count(metrics.recomputed_tokens),
        percent(context?.usage),
        clock(updated),
      ]),
    ),
    total > conversations.length && hint(`The latest ${conversations.length} of ${count(total)}.`),
  ];
