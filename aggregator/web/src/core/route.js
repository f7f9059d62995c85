// A view's address is its selector, then its settings: #/framework/ID/app/NAME?range=24h

const VIEWS = ["", "agent", "framework", "framework/app", "framework/task", "run", "run/task"];
/** The views that have no selector. */
const PAGES = ["failures", "apps", "agents", "cost", "find"];

/** @typedef {Record<string, string | number | undefined>} Settings Empty ones are left out. */

/** @returns {{ view: string, selector: Api.Selector } | undefined} Nothing for an address that is no view's. */
export function currentRoute() {
  const parts = location.hash.replace(/^#\/?/, "").split("?")[0].split("/").filter(Boolean);
  if (parts.length === 1 && PAGES.includes(parts[0])) return { view: parts[0], selector: {} };
  const fields = parts.filter((_, index) => index % 2 === 0);
  if (parts.length % 2 !== 0 || !VIEWS.includes(fields.join("/"))) return undefined;
  try {
    const pairs = fields.map((field, index) => [field, decodeURIComponent(parts[2 * index + 1])]);
    return { view: fields.at(-1) ?? "cluster", selector: Object.fromEntries(pairs) };
  } catch {
    return undefined;
  }
}

/**
 * The address of a view. A chosen time range carries over, except to a single run.
 * @param {Api.Selector} selector @param {Settings} [chosen]
 */
export function href(selector, chosen) {
  const path = Object.entries(selector).filter(([, id]) => id).map(([field, id]) => `${field}/${encodeURIComponent(id)}`);
  const range = selector.task || selector.run || setting("range") === "run" ? "" : setting("range");
  return pageHref(path.join("/"), { range, ...chosen });
}

/** @param {string} path @param {Settings} chosen */
export function pageHref(path, chosen) {
  const given = Object.entries(chosen).filter(([, value]) => value !== undefined && value !== "");
  const query = new URLSearchParams(given.map(([name, value]) => [name, String(value)]));
  return `#/${path}${query.size ? `?${query}` : ""}`;
}

/** A view need not be built again for such a step, which Back makes after a zoom. @param {string[]} urls */
export function differsOnlyInRange(...urls) {
  const withoutRange = urls.map((url) => {
    const [path, query] = new URL(url).hash.replace(/^#\/?/, "").split("?");
    const all = new URLSearchParams(query);
    all.delete("range");
    return `${path}?${all}`;
  });
  return new Set(withoutRange).size === 1;
}

function settings() {
  return new URLSearchParams(location.hash.split("?").slice(1).join("?"));
}

/** @param {string} name @param {string} [fallback] */
export function setting(name, fallback = "") {
  return settings().get(name) ?? fallback;
}

/**
 * Writes a setting into the address.
 * @param {string} name @param {string} value @param {{ canGoBack?: boolean }} [options] Adds an entry to the browser's history.
 */
export function saveSetting(name, value, { canGoBack } = {}) {
  const address = pageHref(location.hash.replace(/^#\/?/, "").split("?")[0], { ...Object.fromEntries(settings()), [name]: value });
  if (canGoBack) history.pushState(null, "", address);
  else history.replaceState(null, "", address);
  dispatchEvent(new Event(`setting:${name}`));
}
