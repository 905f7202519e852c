const FACETS = { run: "Run", source: "From", stage: "Stage", status: "Status", ending: "Ending" };
const ANY_FAILURE = "any failure";
const NO_FILTERS = Object.fromEntries([...Object.keys(FACETS), "search", "credited", "page", "sample"].map((field) => [field, null]));
const rewardOf = (sample, absent) => (Object.keys(sample.rewards).length ? total(Object.values(sample.rewards)) : absent);
const ORDERS = new Map([
  ["latest step", (sample) => -(sample.step ?? 0)],
  ["highest reward", (sample) => -rewardOf(sample, -Number.MAX_VALUE)],
  ["lowest reward", (sample) => rewardOf(sample, Number.MAX_VALUE)],
]);
/** It stays the same when the page is written again, with more steps or beside other runs. */
const sampleId = (sample) => [sample.run, sample.stage, sample.step ?? sample.source, sample.task_id, sample.number].join("~");
const isCredited = (sample) => sample.diff.some(hasCredit);

function samplesSection(runs) {
  const samples = runs.flatMap((run) => run.samples);
  const stored = total(runs.map((run) => run.num_samples));
  const held =
    samples.length < stored
      ? `This page holds ${count(samples.length)} of the ${count(stored)} stored samples: whole groups, evenly spaced, ` +
        "and the same evaluated tasks for every stage. The figures above use them all."
      : `All ${count(stored)} stored samples.`;
  return stored > 0 && section("Samples", `${held} ${SEARCH_HELP}`, sampleBrowser(samples));
}

/** The samples that the address asks for, in its order. */
function chosenSamples(samples) {
  const tests = Object.keys(FACETS).filter(chosen).map((field) => {
    const value = chosen(field);
    return field === "status" && value === ANY_FAILURE ? (sample) => hasFailed(sample.status) : (sample) => sample[field] === value;
  });
  if (chosen("credited")) tests.push(isCredited);
  if (chosen("search")) tests.push(matcher(chosen("search")));
  const found = samples.filter((sample) => tests.every((test) => test(sample)));
  const order = ORDERS.get(chosen("order"));
  return order ? found.map((sample) => [order(sample), sample]).sort(([a], [b]) => a - b).map((pair) => pair[1]) : found;
}

function sampleBrowser(samples) {
  const update = () => pages.replace(chosenSamples(samples));
  const choose = (changes) => {
    remember(changes);
    update();
  };
  const options = (first, values) => [["", first], ...values.map((value) => [value, value])];
  const facet = ([field, label]) => {
    const values = distinct(samples.map((sample) => sample[field])).filter(Boolean);
    const all = field === "status" && values.some(hasFailed) ? [ANY_FAILURE, ...values] : values;
    return (values.length > 1 || chosen(field)) && menu(label, field, options("any", all), update);
  };
  const withCredit = samples.some(isCredited);
  const oninput = (event) => choose({ search: event.target.value });
  const controls = [
    Object.entries(FACETS).map(facet),
    menu("Order", "order", options("as stored", [...ORDERS.keys()]), update),
    element("input", { type: "search", placeholder: 'words, "a phrase", id:NAME', "aria-label": "Search", value: chosen("search"), oninput }),
    (withCredit || chosen("credited")) &&
      checkbox("with line credit", Boolean(chosen("credited")), (isOn) => choose({ credited: isOn && "yes" })),
  ];
  const legend = diffLegend(withCredit);
  const pages = pagedList({ controls, legend, noun: "sample", pageField: "page", linkField: "sample", idOf: sampleId, card: sampleCard });
  pages.open(chosenSamples(samples));
  return pages.node;
}

/** A task's id, which leads to all its samples. */
const taskLink = (id) => link("a.task", "samples", { ...NO_FILTERS, search: queryForTask(id) }, id);

function sampleCard(sample, linkToIt) {
  const origin = `${sample.stage} · ${sample.step ? `step ${sample.step}` : sample.source}`;
  const rewards = Object.entries(sample.rewards).map(([name, value]) =>
    element("span", {}, `${name} `, element("b", {}, signed(value, 2))),
  );
  const head = [badge(sample.status), taskLink(sample.task_id), sample.runColour && key(sample.runColour, sample.run), origin];
  return element(
    "article",
    {},
    element("div.head", {}, head, element("span.rewards", {}, rewards, link("a", "samples", linkToIt, "Link"))),
    sides(replyView(sample), [feedbackView(sample), taskView(sample, sample.unmatched), testList(sample)]),
  );
}
