// Requests to the server, with the tab's key.

import { here, query } from "./address.js";

export const ROOT = new URL("../v1/", import.meta.url);

export const key = {
  get: () => sessionStorage.getItem("key"),
  set: (value) => (value ? sessionStorage.setItem("key", value) : sessionStorage.removeItem("key")),
};

const failure = (message, status) => Object.assign(new Error(message), { status });

export async function get(path, options = {}) {
  if (/[^ -~]/.test(key.get() ?? "")) throw failure("The key has a character that no key has, such as a curly quote.", 401);
  const headers = key.get() ? { authorization: `Bearer ${key.get()}` } : {};
  const url = new URL(`warmline/${path}?${query({ tenant: here().options.tenant, ...options })}`, ROOT);
  const response = await fetch(url, { headers });
  if (response.ok) return response.json();
  const body = await response.json().catch(() => null);
  throw failure(body?.error?.message ?? response.statusText, response.status);
}
