// What the page shows is all in its address: #view/id?options.

export function here() {
  const [path, query] = location.hash.slice(1).split("?");
  const [view, id = ""] = path.split("/");
  // Unlike decodeURIComponent, this takes any escape.
  const decoded = new URLSearchParams(`id=${id.replace(/[+&]/g, encodeURIComponent)}`).get("id");
  return { view, id: decoded, options: Object.fromEntries(new URLSearchParams(query)) };
}

export const query = (options) => new URLSearchParams(Object.entries(options).filter(([, value]) => value));

// An operator stays with the tenant that was chosen.
export function address(view, id, options = {}) {
  const rest = query({ tenant: here().options.tenant, ...options });
  return `#${view}${id ? `/${encodeURIComponent(id)}` : ""}${rest.size ? `?${rest}` : ""}`;
}

export function withOptions(options) {
  const { view, id, options: before } = here();
  return address(view, id, { ...before, ...options });
}
