function ratesSection(runs) {
  const rates = runs.flatMap((run, index) => run.rates.map((rate) => ({ ...rate, run: run.name, index })));
  const tables = distinct(rates.map((rate) => rate.tasks)).map((tasks) => {
    const own = rates.filter((rate) => rate.tasks === tasks);
    const rows = distinct(own.map((rate) => rate.stage)).flatMap((stage) =>
      own.filter((rate) => rate.stage === stage).map((rate, place) => rateRow(rate, place, runs.length > 1)),
    );
    const scale = element("div.ends", {}, element("span", {}, "0%"), element("span", {}, "100%"));
    const gain = own.some((rate) => rate.gain) && "Gain in points";
    const headings = ["Stage", ...(runs.length > 1 ? ["Run"] : []), scale, "Rate", "95% interval", "Tasks", gain];
    return [element("h3", {}, tasks), table(headings, rows)];
  });
  const note = "Greedy pass@1, unless a row says otherwise. A gain is measured on the same tasks, with its 95% interval.";
  return section("Pass rates", rates.length ? note : "Nothing has been evaluated yet.", tables);
}

function rateRow(rate, place, showsRun) {
  const points = (value) => signed(100 * value, 1);
  const { gain } = rate;
  return [
    place === 0 && element("b", {}, rate.stage),
    ...(showsRun ? [key(colour(rate.index), rate.run)] : []),
    element("td.wide", {}, intervalBar(rate, colour(rate.index))),
    element("b", {}, percent(rate.value)),
    rate.interval.map(percent).join(" to "),
    rate.num_tasks && count(rate.num_tasks),
    gain && `${points(gain.value)} (${gain.interval.map(points).join(" to ")}) over ${gain.over}`,
  ];
}

function learnedSection(runs) {
  const stages = stagesOf(runs).filter(({ curves }) => curves.learned_reward && curves.pass_rate);
  const cards = stages.flatMap(({ label, curves, calibrations }) => {
    const overSteps = [
      { label: "learned reward", colour: colour(1), ...pointsOf(curves.learned_reward, true) },
      { label: "pass rate", colour: colour(0), ...pointsOf(curves.pass_rate, true), isRate: true },
    ];
    const byReward = calibrations.map(({ first_step, last_step, bins }, index) => ({
      label: `steps ${first_step} to ${last_step}`,
      colour: colour(index ? 4 : 8),
      xs: bins.map((bin) => bin.reward),
      ys: bins.map((bin) => bin.pass_rate.value),
      intervals: bins.map((bin) => [bin.pass_rate.low, bin.pass_rate.high]),
      isRate: true,
    }));
    const keyed = (title, xLabel, lines) => {
      const figure = chart(`${label}: ${title}`, xLabel, lines);
      figure.append(element("div.keys", {}, lines.map((line) => key(line.colour, line.label))));
      return figure;
    };
    return [keyed("smoothed", "step", overSteps), byReward.length > 0 && keyed("pass rate", "learned reward", byReward)];
  });
  const note = "Against the samples that were also tested. A reward that rises while the pass rate does not is being exploited.";
  return stages.length > 0 && section("Learned reward", note, element("div.charts", {}, cards));
}

function timeSection(runs) {
  const stages = stagesOf(runs);
  const roles = distinct(stages.flatMap((stage) => Object.keys(stage.seconds))).filter((role) => role !== "step");
  const rows = stages.map(({ label, num_steps, is_finished, seconds }) => {
    const longest = Math.max(...Object.values(seconds), 1e-9);
    const bar = (value, shade) =>
      value >= 0.05 &&
      element("div.bar", { style: `--share: ${(100 * value) / longest}%; --shade: ${shade}` }, duration(value));
    const steps = count(num_steps) + (is_finished ? "" : ", unfinished");
    const bars = roles.map((role, index) => bar(seconds[role], colour(index)));
    return [element("b", {}, label), steps, bar(seconds.step, colour(8)), ...bars];
  });
  const note = "Summed over each stage's steps. Roles work at the same time, so theirs may add up to more than the wall time.";
  return stages.length > 0 && section("Time by role", note, table(["Stage", "Steps", "wall time", ...roles], rows));
}

function settingsSection(runs) {
  const settings = runs.map((run) => new Map(Object.entries(run.settings)));
  const names = distinct(settings.flatMap((own) => [...own.keys()]));
  const values = (name) => settings.map((own) => own.get(name));
  const differing = names.filter((name) => distinct(values(name).filter((value) => value !== undefined)).length > 1);
  const listed = (chosen) =>
    table(
      ["Setting", ...runs.map((run, index) => key(colour(index), run.name))],
      chosen.map((name) => [name, ...values(name)].map((text) => element("td.code", {}, text))),
    );
  const note = differing.length ? "Where the runs differ." : runs.length > 1 && "The runs agree in all that they share.";
  const everything = element("details", {}, element("summary", {}, `All ${names.length} settings`), listed(names));
  return names.length > 0 && section("Settings", note, differing.length > 0 && listed(differing), everything);
}
