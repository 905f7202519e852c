const POLL_MILLISECONDS = 2000;

/** Asks the server of `report --watch` for later content, and passes each to `show`. */
function keepCurrent(version, show) {
  const note = element("span", { role: "status" });
  let isOn = true;
  const ask = async (path) => {
    const response = await fetch(path);
    if (!response.ok) throw new Error(response.statusText);
    return response;
  };

  async function poll() {
    try {
      const state = await (await ask("state")).json();
      if (state.version !== version && !isReaderBusy()) {
        const runs = await decode(await (await ask("content")).text());
        keepingState(() => show(runs));
        version = state.version;
      }
      note.textContent = state.problem ? `Not current: ${state.problem}` : "";
    } catch {
      note.textContent = "Not current: the server does not answer";
    }
    note.title = note.textContent;
  }

  async function repeat() {
    if (isOn && !document.hidden) await poll();
    setTimeout(repeat, POLL_MILLISECONDS);
  }

  setTimeout(repeat, POLL_MILLISECONDS);
  document.querySelector("header").append(element("div.live", {}, note, checkbox("Live", true, (value) => (isOn = value))));
}

/** Drawing the page again would close an open menu, and drop a selection. */
function isReaderBusy() {
  const hasOpenMenu = CSS.supports("selector(:open)") && document.querySelector("select:open");
  return Boolean(hasOpenMenu) || (getSelection().toString() !== "" && document.activeElement === document.body);
}

/** Draws the page again, and restores what the address does not hold: open parts, inner scrolling and the focus. */
function keepingState(draw) {
  const parts = () => {
    const [found, counts] = [new Map(), new Map()];
    for (const node of document.querySelectorAll("main :is(details, input, select, button, .sides > div, .about, .scrolls, p, pre)")) {
      const kind = `${node.closest("[data-place]")?.dataset.place} ${node.tagName} ${node.getAttribute("aria-label")}`;
      counts.set(kind, (counts.get(kind) ?? 0) + 1);
      found.set(`${kind} ${counts.get(kind)}`, node);
    }
    return found;
  };
  const stateOf = (node) => {
    const { open, scrollTop, scrollLeft, value, selectionStart, selectionEnd } = node;
    return { open, scrollTop, scrollLeft, value, selectionStart, selectionEnd, hasFocus: node === document.activeElement };
  };
  const [before, top] = [[...parts()].map(([name, node]) => [name, stateOf(node)]), scrollY];
  rememberPlace();
  draw();
  const after = parts();
  const kept = before.filter(([name]) => after.has(name)).map(([name, state]) => [after.get(name), state]);
  for (const [node, { open }] of kept.filter(([node]) => node.tagName === "DETAILS")) {
    node.open = open;
    node.dispatchEvent(new Event("toggle")); // The browser's own event would come after the place has been measured.
  }
  for (const [node, { scrollTop, scrollLeft, value, selectionStart, selectionEnd, hasFocus }] of kept) {
    if (scrollTop || scrollLeft) node.scrollTo(scrollLeft, scrollTop);
    if (hasFocus) node.focus({ preventScroll: true });
    if (hasFocus && node.type === "number") node.value = value;
    if (hasFocus && node.type === "search") node.setSelectionRange(selectionStart, selectionEnd);
  }
  if (chosen("at") && !placeNamed(chosen("at"))) scrollTo(0, top);
  else goToPlace();
}
