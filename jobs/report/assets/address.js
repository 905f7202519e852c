// The address holds all that the reader has chosen, as in #samples?status=failed&page=2, so any view can be shared.

const NO_PLACE = { at: null, down: null };
const SECTION_TOP = 48;
/** `known` is the browser's address when it was last read or written here. */
const address = { section: "", fields: new URLSearchParams(), known: "" };
const chosen = (field) => address.fields.get(field) ?? "";

function readAddress(hash = location.hash) {
  const [section, ...query] = hash.slice(1).split("?");
  Object.assign(address, { section, fields: new URLSearchParams(query.join("?")), known: location.hash });
}

/** The present address with some fields changed. A field may have a list of values, and an empty one is left out. */
function addressWith(changes, section = address.section) {
  const fields = new URLSearchParams(address.fields);
  for (const [field, value] of Object.entries(changes)) {
    fields.delete(field);
    for (const each of Array.isArray(value) ? value : value ? [value] : []) fields.append(field, each);
  }
  return `#${section}${fields.size ? "?" : ""}${fields}`;
}

/** Changes the address. The browser is told once for all the changes of an event, since it limits how often that may be. */
function remember(changes, section) {
  readAddress(addressWith(changes, section));
  queueMicrotask(() => {
    const hash = addressWith({});
    if (hash !== (location.hash || "#")) history.replaceState(null, "", hash);
    address.known = location.hash;
  });
}

/** A link to a section, with some fields changed. It keeps the reader's other choices. */
function link(name, section, changes, ...children) {
  const target = () => addressWith({ ...NO_PLACE, ...changes }, section);
  const refresh = (event) => event.currentTarget.setAttribute("href", target());
  const onclick = (event) => {
    refresh(event);
    if (location.hash === target()) goToPlace();
  };
  return element(name, { href: target(), onclick, onpointerenter: refresh, onfocus: refresh }, children);
}

const places = () => [...document.querySelectorAll("[data-place]")];
const placeNamed = (name) => places().find((node) => node.dataset.place === name);
const topOf = (node) => node.getBoundingClientRect().top;

/** Records the section or card at the top of the window, and how far it has been scrolled past. */
function rememberPlace() {
  if (location.hash !== address.known) return; // A link has been followed, and its view is about to be drawn.
  const node = scrollY > 0 && places().findLast((each) => topOf(each) <= SECTION_TOP + 1);
  if (!node) return remember({ ...NO_PLACE, down: Math.round(scrollY) }, "");
  const section = node.closest("section");
  remember({ at: node !== section && node.dataset.place, down: Math.round(SECTION_TOP - topOf(node)) }, section.id);
}

function goToPlace() {
  const section = placeNamed(address.section);
  const down = Number(chosen("down")) || 0;
  const exact = chosen("at") ? placeNamed(chosen("at")) : down && section;
  const linked = section?.querySelector(".linked");
  if (exact) scrollBy(0, topOf(exact) - SECTION_TOP + down);
  else if (linked) scrollBy(0, topOf(linked) - SECTION_TOP - section.querySelector(".pinned").offsetHeight);
  else if (section) scrollBy(0, topOf(section) - SECTION_TOP);
  else scrollTo(0, address.section ? 0 : down);
}
