// Builds the page's elements. Strings become text nodes, never markup.

export const byId = (id) => document.getElementById(id);

/** `element("td.number", {title: "..."}, "12")`. The properties may be left out. */
export function element(selector, ...children) {
  const [tag, ...classes] = selector.split(".");
  const node = document.createElement(tag);
  node.classList.add(...classes);
  if (children[0]?.constructor === Object) Object.assign(node, children.shift());
  node.append(...children.flat().filter((child) => child != null && child !== false));
  return node;
}

export function table(headings, rows) {
  const line = (tag, cells) =>
    element(
      "tr",
      cells.map((cell) => element(tag, cell)),
    );
  return element(
    "table",
    element("thead", line("th", headings)),
    element(
      "tbody",
      rows.map((cells) => line("td", cells)),
    ),
  );
}

export const empty = (text) => element("p.empty", text);

export function setText(node, text) {
  if (node.textContent !== text) node.textContent = text;
}

const shown = new WeakMap();

/** Rebuilds `node` only when `data` has changed, so that focus and selected text survive. */
export function show(node, data, build) {
  const key = JSON.stringify(data);
  if (shown.get(node) === key) return;
  shown.set(node, key);
  node.replaceChildren(...[build(data)].flat().filter(Boolean));
}
