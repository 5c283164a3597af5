// Pieces that several views use.

import { h } from "./dom.js";
import { setOpen, state } from "./state.js";

// name isolates a user's text, so that its direction cannot reorder what is around it.
export const name = (text) => h("bdi", text);

// badge has a shape for each level, for those who cannot tell the colours apart.
export const badge = (level, text) => h("span.badge", { class: level }, text);

export const empty = (...text) => h("p.panel.empty", text);

export const section = (id, title, note, ...content) =>
  h("section", { id, key: id, "aria-label": title }, h("div.heading", h("h2", title), h("span.muted", note)), content);

// fold calls body only while it is open. The state then holds value under its key.
export function fold(key, summary, body, { value, onOpen } = {}) {
  const ontoggle = ({ target }) => {
    if (target.open && !state.open.has(key)) onOpen?.();
    setOpen(key, target.open, value);
  };
  return h("details", { key, open: state.open.has(key), ontoggle }, h("summary", summary), state.open.has(key) && h("div.unfolded", body()));
}

// few shows the first of a list, with a button for the rest.
export function few(key, items, most, view) {
  const all = state.open.has(key);
  return [
    (all ? items : items.slice(0, most)).map(view),
    items.length > most && h("button.more", { key, "aria-expanded": String(all), onclick: () => setOpen(key, !all) }, all ? "Show fewer" : `Show all ${items.length}`),
  ];
}

// table labels each cell, since on a phone a row becomes a list.
export const table = (heads, rows) =>
  h("table",
    h("thead", h("tr", heads.map((head) => h("th", { scope: "col" }, head)))),
    h("tbody", rows.map((cells) => h("tr", cells.map((cell, i) => h("td", { "data-label": heads[i] }, h("span", [cell])))))));
