// Makes elements, and formats numbers. Strings only ever become text nodes, so no name can become markup.

const byId = (id) => document.getElementById(id);

function filled(element, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (name.startsWith("on")) element[name] = value;
    else if (name === "style")
      for (const [key, x] of Object.entries(value)) element.style.setProperty(key, x);
    else if (value !== false && value != null) element.setAttribute(name, value);
  }
  for (const child of children.flat(Infinity)) if (child) element.append(child);
  return element;
}

const html = (tag, attributes = {}, ...children) => filled(document.createElement(tag), attributes, children);
const svg = (tag, attributes = {}, ...children) =>
  filled(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);

/** Replaces the children of the element `id`. */
function fill(id, ...children) {
  byId(id).replaceChildren();
  filled(byId(id), {}, children);
}

const classes = (...names) => names.filter(Boolean).join(" ");
const styled = (kind, ...children) => html("span", { class: kind }, children);
const bold = (...children) => html("b", {}, children);
const small = (...children) => html("small", {}, children);
const chip = (kind, text) => styled(`chip ${kind}`, text);
const hint = (text) => html("p", { class: "hint" }, text);
const section = (title, ...children) => html("section", {}, html("h3", {}, title), children);

const sum = (numbers) => numbers.reduce((a, b) => a + b, 0);
const plural = (count, noun) => `${count.toLocaleString("en")} ${noun}${count === 1 ? "" : "s"}`;

function scaled(value, units) {
  let unit = 0;
  for (; value >= 1000 && unit < units.length - 1; unit++) value /= 1000;
  return `${value >= 100 ? Math.round(value) : Number(value.toPrecision(3))} ${units[unit]}`;
}

const bytes = (count) => scaled(count, ["B", "kB", "MB", "GB", "TB"]);
const duration = (seconds) => scaled(seconds * 1e9, ["ns", "µs", "ms", "s"]);
const shortPlace = (place) => place.split(/[\\/]/).at(-1);
const placeLabel = (place) => html("span", { class: "place", title: place }, shortPlace(place));

/** Rows for the first of `items`, and a button for more. */
function paged(items, row, size = 100) {
  const rest = items.slice(size);
  const onclick = (event) => event.target.replaceWith(paged(rest, row, size));
  const more = rest.length > 0 && html("button", { class: "more", onclick }, `${rest.length} more`);
  const rows = items.slice(0, size).map((item) => row(item));
  return html("div", {}, rows, more);
}
