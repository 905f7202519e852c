/** Each run with all its stages, and how far it has come. */
function progressView(runs) {
  const stageView = ({ name, is_finished, step, planned_steps }) => {
    const state = step ? `step ${count(step)}${planned_steps ? ` of ${count(planned_steps)}` : ""}` : "not finished";
    return is_finished ? element("li.done", {}, name) : element("li", {}, `${name}: ${state}`);
  };
  const runView = (run) =>
    element(
      run.isFinished ? "div.run" : "div.run.warning",
      {},
      element("b", {}, runs.length > 1 ? key(run.colour, run.name) : run.name),
      element(run.isFinished ? "span.badge.good" : "span.badge.caution", {}, run.isFinished ? "Finished" : "Unfinished"),
      element("span", {}, run.title),
      element("ol", {}, run.stages.map(stageView)),
      !run.isFinished && element("p", {}, "It is still running or was stopped. The figures below are those that it has so far."),
    );
  return element("div.progress", {}, runs.map(runView));
}

function ratesSection(runs) {
  const evaluations = evaluationsOf(runs);
  const rates = runs.flatMap((run) => run.rates.map((rate) => ({ ...rate, run, changes: changesLink(evaluations, run, rate) })));
  const tables = distinct(rates.map((rate) => rate.tasks)).map((tasks) => {
    const own = rates.filter((rate) => rate.tasks === tasks);
    const rows = distinct(own.map((rate) => rate.stage)).flatMap((stage) =>
      own.filter((rate) => rate.stage === stage).map((rate, place) => rateRow(rate, place, runs.length > 1)),
    );
    const scale = element("div.ends", {}, element("span", {}, "0%"), element("span", {}, "100%"));
    const gain = own.some((rate) => rate.gain) && "Gain in points";
    const changes = own.some((rate) => rate.changes) && "Tasks changed";
    const headings = ["Stage", ...(runs.length > 1 ? ["Run"] : []), scale, "Rate", "95% interval", "Tasks", gain, changes];
    return [element("h3", {}, tasks), table(headings, rows)];
  });
  const note = "Greedy pass@1, unless a row says otherwise. A gain is measured on the same tasks, with its 95% interval.";
  return section("Pass rates", rates.length ? note : "Nothing has been evaluated yet.", tables);
}

function rateRow(rate, place, showsRun) {
  const points = (value) => signed(100 * value, 1);
  const { gain, run } = rate;
  return [
    place === 0 && element("b", {}, rate.stage),
    ...(showsRun ? [key(run.colour, run.name)] : []),
    element("td.wide", {}, intervalBar(rate, run.lookOf(rate.stage).colour)),
    element("b", {}, percent(rate.value)),
    rate.interval.map(percent).join(" to "),
    rate.num_tasks && count(rate.num_tasks) + (rate.num_unprepared ? ` (${count(rate.num_unprepared)} not prepared)` : ""),
    gain && `${points(gain.value)} (${gain.interval.map(points).join(" to ")}) over ${gain.over}`,
    rate.changes,
  ];
}

function timeSection(runs) {
  const stages = stagesOf(runs);
  const roles = distinct(stages.flatMap((stage) => Object.keys(stage.seconds))).filter((role) => role !== "step");
  const rows = stages.map(({ label, colour: shade, step, is_finished, seconds }) => {
    const longest = Math.max(...Object.values(seconds), 1e-9);
    const bar = (value) =>
      value >= 0.05 &&
      element("div.bar", { style: `--share: ${(100 * value) / longest}%; --shade: ${shade}` }, duration(value));
    const steps = count(step) + (is_finished ? "" : ", unfinished");
    return [element("b", {}, label), steps, ...["step", ...roles].map((role) => bar(seconds[role]))];
  });
  const note = "Summed over each stage's steps. Roles work at the same time, so theirs may add up to more than the wall time.";
  return stages.length > 0 && section("Time by role", note, table(["Stage", "Steps", "wall time", ...roles], rows));
}

function settingsSection(runs) {
  const settings = runs.map((run) => new Map(Object.entries(run.settings)));
  const names = mergedOrder(settings.map((own) => [...own.keys()]));
  const values = (name) => settings.map((own) => own.get(name));
  const differing = names.filter((name) => distinct(values(name)).length > 1);
  const cell = (text) => (text === undefined ? element("td.absent", {}, "absent") : element("td.code", {}, text));
  const listed = (rows) =>
    table(
      ["Setting", ...runs.map((run) => (runs.length > 1 ? key(run.colour, run.name) : run.name))],
      rows.map((name) => [name, ...values(name)].map(cell)),
    );
  const note = differing.length ? "Where the runs differ." : runs.length > 1 && "The runs have the same settings.";
  const everything = element("details", {}, element("summary", {}, `All ${names.length} settings`), listed(names));
  return names.length > 0 && section("Settings", note, differing.length > 0 && listed(differing), everything);
}

/** All the names in some lists. One that earlier lists lack comes after its neighbour in its own. */
function mergedOrder(lists) {
  const merged = [];
  for (const names of lists) {
    let place = 0;
    for (const name of names) {
      if (!merged.includes(name)) merged.splice(place, 0, name);
      place = merged.indexOf(name) + 1;
    }
  }
  return merged;
}
