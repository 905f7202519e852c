// Every string reaches the page through `element`, as a text node or an attribute. None is ever parsed as markup.

const SVG_TAGS = new Set(["svg", "g", "line", "polyline", "circle", "text"]);

/** `name` is a tag with any classes, as in "td.number". */
function element(name, attributes, ...children) {
  const [tag, ...classes] = name.split(".");
  const node = SVG_TAGS.has(tag)
    ? document.createElementNS("http://www.w3.org/2000/svg", tag)
    : document.createElement(tag);
  node.classList.add(...classes);
  for (const [key, value] of Object.entries(attributes)) {
    if (key.startsWith("on")) node.addEventListener(key.slice(2), value);
    else if (value !== false) node.setAttribute(key, value);
  }
  node.append(...children.flat(Infinity).filter((child) => child || child === 0));
  return node;
}

function section(title, note, ...body) {
  const id = title.toLowerCase().replaceAll(" ", "-");
  return element("section", { id, "data-place": id }, element("h2", {}, title), element("p.note", {}, note), body);
}

function table(headings, rows) {
  const cell = (content) => (content?.tagName === "TD" ? content : element("td", {}, content));
  const head = element("thead", {}, element("tr", {}, headings.map((heading) => element("th", {}, heading))));
  const body = element("tbody", {}, rows.map((row) => element("tr", {}, row.map(cell))));
  return element("div.scrolls", {}, element("table", {}, head, body));
}

/** A part that can be opened. Its content is made only then, because it may be large. */
function foldedView(title, open, makeContent) {
  const fill = () => node.open && node.children.length === 1 && node.append(makeContent());
  const node = element("details", { open, ontoggle: fill }, element("summary", {}, title));
  fill();
  return node;
}

function checkbox(label, checked, change) {
  const onchange = (event) => change(event.target.checked);
  return element("label", {}, element("input", { type: "checkbox", checked, onchange }), label);
}

const key = (shade, label) => element("span.key", {}, element("i", { style: `background: ${shade}` }), label);
const distinct = (items) => [...new Set(items)];
const total = (numbers) => numbers.reduce((sum, each) => sum + each, 0);
const count = (value) => value.toLocaleString("en");
const counted = (number, noun) => `${count(number)} ${noun}${number === 1 ? "" : "s"}`;
const percent = (value) => `${(100 * value).toFixed(1)}%`;
const signed = (value, digits) => (value < 0 ? "−" : "+") + Math.abs(value).toFixed(digits);

function brief(value) {
  const size = Math.abs(value);
  if (size >= 1e6 || (size > 0 && size < 1e-3)) return Number(value.toPrecision(3)).toExponential();
  return String(size >= 100 ? Math.round(value) : Number(value.toPrecision(3)));
}

function duration(seconds) {
  if (seconds < 100) return `${seconds.toFixed(seconds < 10 ? 1 : 0)} s`;
  return seconds < 6000 ? `${(seconds / 60).toFixed(1)} min` : `${(seconds / 3600).toFixed(1)} h`;
}
