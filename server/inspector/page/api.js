// Requests to the server, with the tab's key.

const ROOT = new URL("../v1/warmline/", import.meta.url);

export const key = {
  get: () => sessionStorage.getItem("key"),
  set: (value) => (value ? sessionStorage.setItem("key", value) : sessionStorage.removeItem("key")),
};

export async function get(path) {
  const headers = key.get() ? { authorization: `Bearer ${key.get()}` } : {};
  const response = await fetch(new URL(path, ROOT), { headers });
  if (response.ok) return response.json();
  const body = await response.json().catch(() => null);
  throw Object.assign(new Error(body?.error?.message ?? response.statusText), { status: response.status });
}
