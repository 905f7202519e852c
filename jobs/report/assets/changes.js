const CHANGES = { broken: "bad", fixed: "good", "still failing": "none", "still passing": "none" };
const evaluationId = (run, source, stage) => [run.name, stage, source].join("~");

/** Each stage's outcomes on each set of tasks, for all the runs. */
function evaluationsOf(runs) {
  const hasSeveralSets = distinct(runs.flatMap((run) => run.evaluations.map(({ source }) => source))).length > 1;
  return runs.flatMap((run) =>
    run.evaluations.map((evaluation) => {
      const { label, colour: shade } = run.lookOf(evaluation.stage);
      const id = evaluationId(run, evaluation.source, evaluation.stage);
      return { ...evaluation, run, id, shade, label: hasSeveralSets ? `${label} · ${evaluation.source}` : label };
    }),
  );
}

/** A digest that is only the start of another is of the same task, before it took files from its repository. */
const areDifferent = (one, other) => !one.startsWith(other) && !other.startsWith(one);

/** Pairs the outcomes of the tasks that both evaluations judged. Two tasks with one id must also have the same code and tests. */
function compare(before, after) {
  const earlier = new Map(before.outcomes.map((outcome) => [outcome.task_id, outcome]));
  const pairs = [];
  let numDifferent = 0;
  for (const now of after.outcomes) {
    const then = earlier.get(now.task_id);
    if (!then || UNJUDGED.includes(then.status) || UNJUDGED.includes(now.status)) continue;
    const [didPass, passes] = [then.status === "passed", now.status === "passed"];
    const change = didPass ? (passes ? "still passing" : "broken") : passes ? "fixed" : "still failing";
    if (then.digest && now.digest && areDifferent(then.digest, now.digest)) numDifferent += 1;
    else pairs.push({ id: now.task_id, change, outcomes: [then, now], evaluations: [before, after] });
  }
  return { pairs, numDifferent, numOf: (change) => pairs.filter((pair) => pair.change === change).length };
}

/** The last stages of the first and the last run, if they share tasks. Otherwise, the last stage and its parent. */
function usualComparison(evaluations) {
  const lastOf = (run) => evaluations.findLast((each) => each.run === run && each.source === run.evaluations[0].source);
  const [first, after] = [lastOf(evaluations[0].run), lastOf(evaluations.at(-1).run)];
  if (first !== after && compare(first, after).pairs.length > 0) return [first, after];
  const others = evaluations.filter((each) => each !== after && each.run === after.run && each.source === after.source);
  const parent = after.run.rates.find((rate) => rate.tasks === after.source && rate.stage === after.stage)?.gain?.over;
  return [others.find((each) => each.stage === parent) ?? others.at(-1) ?? (first !== after && first), after];
}

/** For a pass rate with a gain, a link to the tasks that make up that gain. */
function changesLink(evaluations, run, rate) {
  const find = (stage) => evaluations.find(({ id }) => id === evaluationId(run, rate.tasks, stage));
  const [before, after] = [find(rate.gain?.over), find(rate.stage)];
  if (!rate.gain || !before || !after) return false;
  const { numOf } = compare(before, after);
  const fields = { before: before.id, after: after.id, show: null, task: null, "changes-page": null };
  return link("a", "changes", fields, `${count(numOf("fixed"))} fixed, ${count(numOf("broken"))} broken`);
}

function changesSection(runs) {
  const evaluations = evaluationsOf(runs);
  const usual = evaluations.length > 1 ? usualComparison(evaluations) : [];
  if (!usual[0]) return false;
  const tally = element("p.tally", {});
  const ends = () => ["before", "after"].map((field, side) => (chosen(field) ? evaluations.find(({ id }) => id === chosen(field)) : usual[side]));

  function chosenPairs() {
    const [before, after] = ends();
    if (!before || !after) {
      tally.replaceChildren("The address names an evaluation that this page does not have.");
      return [];
    }
    const comparison = compare(before, after);
    tally.replaceChildren(...tallyOf(comparison, before, after));
    const wanted = chosen("show") ? [chosen("show")] : ["broken", "fixed"];
    const found = wanted.flatMap((change) => comparison.pairs.filter((pair) => pair.change === change));
    const isHeld = (pair) => Number(pair.outcomes.every((outcome) => "sample" in outcome));
    return found.sort((a, b) => isHeld(b) - isHeld(a));
  }

  const update = () => pages.replace(chosenPairs());
  const options = evaluations.map(({ id, label }) => [id, label]);
  const controls = [
    menu("Before", "before", options, update, usual[0].id),
    menu("After", "after", options, update, usual[1].id),
    menu("Show", "show", [["", "broken or fixed"], ...Object.keys(CHANGES).map((change) => [change, change])], update),
  ];
  const pages = pagedList({ controls, legend: tally, noun: "task", pageField: "changes-page", linkField: "task", idOf: ({ id }) => id, card: pairCard });
  pages.open(chosenPairs());
  return section("Changes", "The tasks that were fixed or broken between two stages or two runs, by their greedy replies.", pages.node);
}

function tallyOf({ pairs, numDifferent, numOf }, before, after) {
  const counts = Object.keys(CHANGES).map((change) => `${count(numOf(change))} ${change}`).join(", ");
  const numUnpaired = distinct([...before.outcomes, ...after.outcomes].map((each) => each.task_id)).length - pairs.length - numDifferent;
  return [
    pairs.length ? element("b", {}, `Of ${counted(pairs.length, "task")}: ${counts}.`) : "These two have no judged task in common.",
    numDifferent ? ` Left out: ${counted(numDifferent, "task")} with the same id but other code or tests.` : "",
    numUnpaired ? ` Left out: ${counted(numUnpaired, "task")} without a verdict in both.` : "",
  ];
}

function pairCard({ id, change, outcomes, evaluations }, linkToIt) {
  const samples = outcomes.map((outcome, side) => evaluations[side].run.samples[outcome.sample]);
  const half = (sample, side) => [
    element("div.author", {}, key(evaluations[side].shade, evaluations[side].label), badge(outcomes[side].status)),
    sample ? [feedbackView(sample), replyView(sample), testList(sample)] : element("p.note", {}, "A higher --max-samples would show this reply."),
  ];
  const statement = samples.find((sample) => sample?.statement)?.statement;
  const unmatched = samples.find((sample) => sample?.unmatched?.length)?.unmatched;
  const fields = { ...linkToIt, before: evaluations[0].id, after: evaluations[1].id };
  const head = [element(`span.badge.${CHANGES[change]}`, {}, change), taskLink(id), element("span.rewards", {}, link("a", "changes", fields, "Link"))];
  return element(
    "div.pair",
    {},
    element("div.head", {}, head),
    statement && element("div.about", {}, taskView({ statement }, unmatched)),
    sides(...samples.map(half)),
  );
}
