const PAGE_SIZE = 10;

/**
 * A list that shows a page at a time, under its `controls`.
 * The address holds the page in `pageField`, and in `linkField` the id of an item that a link points to.
 */
function pagedList({ controls, legend, noun, pageField, linkField, idOf, card }) {
  const [list, place, notice] = [element("div", {}), element("output", {}), element("div", {})];
  let [items, page] = [[], 0];

  function draw(number) {
    const last = Math.max(Math.ceil(items.length / PAGE_SIZE) - 1, 0);
    page = Math.min(Math.max(Math.floor(number) || 0, 0), last);
    Object.assign(field, { value: page + 1, max: last + 1 });
    [back.disabled, onward.disabled] = [page === 0, page === last];
    place.textContent = `of ${count(last + 1)}, with ${counted(items.length, noun)}`;
    const cards = items.slice(page * PAGE_SIZE, (page + 1) * PAGE_SIZE).map((item) => {
      const id = idOf(item);
      const node = card(item, { [linkField]: id, [pageField]: null });
      node.dataset.place = `${noun} ${id}`;
      node.classList.toggle("linked", id === chosen(linkField));
      return node;
    });
    list.replaceChildren(...(cards.length ? cards : [element("p.note", {}, `No ${noun} matches.`)]));
  }

  function turnTo(number) {
    notice.replaceChildren();
    remember({ [linkField]: null });
    draw(number);
    remember({ [pageField]: page > 0 && page + 1 });
    if (topOf(node) < SECTION_TOP) node.scrollIntoView();
    rememberPlace();
  }

  const back = element("button", { onclick: () => turnTo(page - 1) }, "Previous");
  const onward = element("button", { onclick: () => turnTo(page + 1) }, "Next");
  const onchange = (event) => turnTo(event.target.value - 1);
  const field = element("input", { type: "number", min: 1, "aria-label": "Page", onchange });
  const bar = element("div.controls.pinned", {}, controls, element("span.aside", {}, back, field, place, onward));
  const node = element("div.browser", {}, bar, legend, notice, list);
  return {
    node,
    /** Shows the items at the page that the address names. */
    open(found) {
      items = found;
      const wanted = chosen(linkField);
      const index = wanted ? items.findIndex((item) => idOf(item) === wanted) : -1;
      const absence = `The linked ${noun}, ${wanted}, is not among those that this page holds with these choices.`;
      if (wanted && index < 0) notice.append(element("p.warning", {}, absence));
      draw(index >= 0 ? index / PAGE_SIZE : chosen(pageField) - 1);
    },
    /** Shows other items, from their first page. */
    replace(found) {
      items = found;
      turnTo(0);
    },
  };
}

/** A menu for a field of the address. `options` are pairs of a value and its text, and `usual` is the default value. */
function menu(label, field, options, change, usual = options[0][0]) {
  const current = chosen(field) || usual;
  const all = options.some(([value]) => value === current) ? options : [...options, [current, current]];
  const onchange = (event) => {
    remember({ [field]: all[event.target.selectedIndex][0] });
    change();
  };
  const items = all.map(([value, text]) => element("option", { selected: value === current }, text));
  return element("label", {}, label, element("select", { "aria-label": label, onchange }, items));
}
