// The parts that answers are built from.

export const byId = (id) => document.getElementById(id);
export const percent = (share) => `${Math.round(100 * share)}%`;
export const number = (count) => count.toLocaleString("en");

/** A new element. Strings among its children become text, never markup. */
export function make(tag, properties = {}, ...children) {
  const element = Object.assign(document.createElement(tag), properties);
  element.append(...children);
  return element;
}

export const muted = (text) => make("p", { className: "muted" }, text);
export const picture = (thumbnail, name) => make("img", { src: thumbnail, alt: name, title: name });

export function bars(rows) {
  const row = ([name, share]) => {
    const bar = make("progress", { value: share, ariaHidden: "true" });
    return make("tr", {}, make("th", { scope: "row" }, name), make("td", {}, bar), make("td", {}, percent(share)));
  };
  return make("table", {}, ...rows.map(row));
}

export function figure(thumbnail, name, ...lines) {
  const caption = make("figcaption", {}, ...lines.map((line) => make("div", {}, line)));
  return make("figure", {}, picture(thumbnail, name), caption);
}

/** A query's image, beside the start of its answer. */
export function besideQuery({ file, thumbnail }, ...children) {
  return make("div", { className: "row" }, picture(thumbnail, file.name), make("div", {}, ...children));
}

/** What a model wrote. That it was cut comes first, where a long reply cannot hide it. */
export function written({ text, cut_at }) {
  const advice = `Cut at its limit of ${cut_at} tokens. Raise “Most tokens in a reply” for the rest.`;
  const warning = cut_at ? make("p", { className: "warning" }, advice) : "";
  return [warning, make("p", { className: "reply" }, text || "(an empty reply)")];
}
