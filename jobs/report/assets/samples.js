const PAGE_SIZE = 10;
const FACETS = { run: "Run", source: "From", stage: "Stage", status: "Status", ending: "Ending" };
const rewardOf = (sample, absent) => (Object.keys(sample.rewards).length ? total(Object.values(sample.rewards)) : absent);
const ORDERS = {
  "as stored": null,
  "latest step": (sample) => -(sample.step ?? 0),
  "highest reward": (sample) => -rewardOf(sample, -Number.MAX_VALUE),
  "lowest reward": (sample) => rewardOf(sample, Number.MAX_VALUE),
};
const hasCredit = (line) => "reward" in line || "bonus" in line;
const creditOf = (line) => (line.reward ?? 0) + (line.bonus ?? 0);

function samplesSection(runs) {
  for (const run of runs) {
    for (const sample of run.samples) {
      Object.assign(sample, { run: run.name, statement: run.statements[sample.source]?.[sample.task_id] });
    }
  }
  const samples = runs.flatMap((run) => run.samples);
  const stored = total(runs.map((run) => run.num_samples));
  const note =
    samples.length < stored
      ? `This page holds ${count(samples.length)} of the ${count(stored)} stored samples: whole groups, evenly spaced. ` +
        "The figures above use them all."
      : `All ${count(stored)} stored samples.`;
  return stored > 0 && section("Samples", note, sampleBrowser(samples, runs.length > 1));
}

function sampleBrowser(samples, showsRun) {
  const wanted = { facets: {}, words: "", order: null, onlyCredited: false };
  const list = element("div", {});
  const place = element("output", {});
  let [found, page] = [samples, 0];

  function turnTo(number) {
    const last = Math.max(Math.ceil(found.length / PAGE_SIZE) - 1, 0);
    page = Math.min(Math.max(Math.floor(number) || 0, 0), last);
    Object.assign(pageField, { value: page + 1, max: last + 1 });
    [back.disabled, onward.disabled] = [page === 0, page === last];
    place.textContent = `of ${count(last + 1)}, with ${count(found.length)} samples`;
    const shown = found.slice(page * PAGE_SIZE, (page + 1) * PAGE_SIZE);
    list.replaceChildren(...shown.map((sample) => sampleCard(sample, showsRun)));
    if (list.parentNode?.getBoundingClientRect().top < 0) list.parentNode.scrollIntoView();
  }

  function want(changes) {
    const { facets, words, order, onlyCredited } = Object.assign(wanted, changes);
    const required = Object.entries(facets).filter(([, value]) => value);
    found = samples.filter(
      (sample) =>
        required.every(([field, value]) => sample[field] === value) &&
        (!onlyCredited || sample.diff.some(hasCredit)) &&
        (!words || searchable(sample).includes(words)),
    );
    if (order) found = found.map((sample) => [order(sample), sample]).sort(([a], [b]) => a - b).map((pair) => pair[1]);
    turnTo(0);
  }

  const facet = ([field, label]) => {
    const values = distinct(samples.map((sample) => sample[field])).filter(Boolean);
    const choose = (index) => want({ facets: { ...wanted.facets, [field]: values[index - 1] } });
    return values.length > 1 && menu(label, ["any", ...values], choose);
  };
  const oninput = (event) => want({ words: event.target.value.toLowerCase() });
  const back = element("button", { onclick: () => turnTo(page - 1) }, "Previous");
  const onward = element("button", { onclick: () => turnTo(page + 1) }, "Next");
  const onchange = (event) => turnTo(event.target.value - 1);
  const pageField = element("input", { type: "number", min: 1, "aria-label": "Page", onchange });
  const controls = element(
    "div.controls.pinned",
    {},
    Object.entries(FACETS).map(facet),
    menu("Order", Object.keys(ORDERS), (index) => want({ order: Object.values(ORDERS)[index] })),
    element("input", { type: "search", placeholder: "Task, reply or message", "aria-label": "Search", oninput }),
    samples.some((sample) => sample.diff.some(hasCredit)) &&
      checkbox("with line credit", false, (onlyCredited) => want({ onlyCredited })),
    element("span.aside", {}, back, pageField, place, onward),
  );
  turnTo(0);
  return element("div.browser", {}, controls, list);
}

function menu(label, options, choose) {
  const attributes = { "aria-label": label, onchange: (event) => choose(event.target.selectedIndex) };
  return element("label", {}, label, element("select", attributes, options.map((text) => element("option", {}, text))));
}

function searchable(sample) {
  const { task_id, reply, feedback, message, tests } = sample;
  const turns = () => (sample.turns ?? []).flatMap((turn) => [turn.reply, turn.observation]);
  sample.words ??= [task_id, reply, feedback, message, ...tests.map((test) => test.message), ...turns()].join("\n").toLowerCase();
  return sample.words;
}

function badge(status) {
  const tone = status === "passed" ? "good" : ["not_run", "dropped"].includes(status) ? "none" : "bad";
  return element(`span.badge.${tone}`, {}, status.replaceAll("_", " "));
}

function sampleCard(sample, showsRun) {
  const { statement, diff, feedback, reply } = sample;
  const origin = [showsRun && sample.run, sample.stage, sample.step ? `step ${sample.step}` : sample.source];
  const rewards = Object.entries(sample.rewards).map(([name, value]) =>
    element("span", {}, `${name} `, element("b", {}, signed(value, 2))),
  );
  const head = [badge(sample.status), element("b", {}, sample.task_id), origin.filter(Boolean).join(" · ")];
  const author = feedback === undefined ? "The reply" : "The editor's reply";
  const whole = element("details", { open: !diff.length }, element("summary", {}, author), element("pre", {}, reply));
  const beside = [
    feedback !== undefined && [element("h4", {}, "Feedback"), element("p.feedback", {}, feedback)],
    statement?.description && [element("h4", {}, "Task"), element("p.statement", {}, statement.description)],
    testList(sample),
  ];
  return element(
    "article",
    {},
    element("div.head", {}, head, element("span.rewards", {}, rewards)),
    element("div.sides", {}, element("div", {}, diff.length > 0 && diffView(diff), sample.turns ? turnList(sample) : reply && whole), element("div", {}, beside)),
  );
}

/** An agent's episode. A turn shows the reward or the bonus that went to its tokens, if any did. */
function turnList({ turns, ending }) {
  const item = (turn, index) => {
    const shares = ["reward", "bonus"].filter((name) => name in turn).map((name) => `${name} ${signed(turn[name], 2)}`);
    return element(
      "div.turn",
      {},
      element("h4", {}, [`Turn ${index + 1}`, ...shares].join(" · ")),
      element("pre", {}, turn.reply),
      turn.observation && element("pre.observation", {}, turn.observation),
    );
  };
  const summary = `${turns.length} ${turns.length === 1 ? "turn" : "turns"}, ended by: ${ending === "done" ? "submit" : ending}`;
  return element("details", { open: turns.length <= 6 }, element("summary", {}, summary), turns.map(item));
}

/** Where spans have credit, it takes the place of the usual colours. The span with the most is the darkest. */
function diffView(lines) {
  const isCredited = lines.some(hasCredit);
  const most = Math.max(...lines.map((line) => Math.abs(creditOf(line))), 1e-9);
  const kinds = { " ": "same", "-": "removed", "+": "added", "@": "place" };
  const row = (line, index) => {
    const [credit, previous] = [creditOf(line), lines[index - 1]];
    const opensSpan = hasCredit(line) && !(hasCredit(previous) && creditOf(previous) === credit);
    const shares = ["reward", "bonus"].filter((name) => name in line).map((name) => `${name} ${signed(line[name], 2)}`);
    const strength = Math.round((45 * Math.abs(credit)) / most);
    const shade = `color-mix(in srgb, var(${credit < 0 ? "--blame" : "--credit"}) ${strength}%, transparent)`;
    return element(
      `div.line.${kinds[line.sign]}`,
      { style: hasCredit(line) && `background: ${shade}` },
      element("span.sign", {}, line.sign !== "@" && line.sign),
      element("code", {}, line.text),
      opensSpan && element("span.credit", {}, shares.join(", ")),
    );
  };
  return element(isCredited ? "div.diff.credited" : "div.diff", {}, lines.map(row));
}

function testList({ tests, passed, total: all, message, statement }) {
  const item = (test) =>
    element(
      "li",
      {},
      badge(test.status),
      element("div", {}, element("code", {}, statement?.cases[test.name] ?? test.name), test.message && element("pre", {}, test.message)),
    );
  const more = all - tests.length;
  return [
    tests.length > 0 && element("h4", {}, `Tests: ${passed} of ${all} pass${more > 0 ? `; ${count(more)} are not shown` : ""}`),
    message && element("pre.problem", {}, message),
    tests.length > 0 && element("ul.tests", {}, tests.map(item)),
  ];
}
