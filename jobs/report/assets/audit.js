function learnedSection(runs) {
  const stages = stagesOf(runs).filter((stage) => stage.audit);
  const block = (stage) =>
    element(
      "div.audit",
      {},
      element("h3", {}, key(stage.colour, stage.label)),
      findingView(stage.audit),
      element("div.charts", {}, stage.audit.tested && rewardChart(stage), stage.calibrations.length > 0 && calibrationChart(stage)),
    );
  const note =
    "Both lines are smoothed, and come from the same samples: those that were also tested. The reward is drawn at the pass rate that it predicts, " +
    "on the audit's scale. A reward that is being exploited climbs away from the pass rate.";
  return stages.length > 0 && section("Learned reward", note, stages.map(block));
}

function findingView({ diverged_at_step, step, gap, limit, num_tested, num_needed }) {
  const points = (value) => (100 * Math.abs(value)).toFixed(1);
  const latest =
    gap !== undefined &&
    ` At step ${count(step)}, the pass rate had gained ${points(gap)} points ${gap < 0 ? "more" : "less"} than the reward predicts.` +
      (limit === undefined ? "" : ` The alarm needs a shortfall of more than ${points(limit)}.`);
  if (diverged_at_step !== undefined) {
    return element("p.finding.warning", {}, element("b", {}, `The audit found that reward and tests diverged at step ${count(diverged_at_step)}.`), latest);
  }
  if (latest) return element("p.finding", {}, element("b", {}, "The audit has recorded no divergence."), latest);
  const lack = ` It needs ${count(num_needed)} tested samples, and has ${count(num_tested)}.`;
  return element("p.finding", {}, element("b", {}, "The audit has no finding."), lack);
}

function rewardChart({ colour: shade, audit: { tested } }) {
  const rewardAt = (rate) => tested.first_reward + (rate - tested.first_pass_rate) * tested.scale;
  const { xs, ys } = pointsOf(tested.reward, true);
  const predicted = ys.map((reward) => tested.first_pass_rate + (reward - tested.first_reward) / tested.scale);
  const lines = [
    { label: "pass rate", colour: shade, ...pointsOf(tested.pass_rate, true) },
    { label: "learned reward (right axis)", colour: NEUTRAL, dash: DASHES[1], xs, ys: predicted, say: (rate) => brief(rewardAt(rate)) },
  ];
  const title = `By step, of ${count(tested.num_samples)} tested samples`;
  return withKeys(chart(title, "step", lines, { isRate: true, onTheRight: rewardAt }), lines);
}

function calibrationChart({ colour: shade, calibrations }) {
  const lines = calibrations.map(({ first_step, last_step, bins }, index) => ({
    label: `steps ${first_step} to ${last_step}`,
    colour: shade,
    dash: DASHES[index < calibrations.length - 1 ? 2 : 0],
    xs: bins.map((bin) => bin.reward),
    ys: bins.map((bin) => bin.pass_rate.value),
    intervals: bins.map((bin) => [bin.pass_rate.low, bin.pass_rate.high]),
  }));
  return withKeys(chart("Pass rate by reward, of those that are stored", "learned reward", lines, { isRate: true }), lines);
}

function withKeys(figure, lines) {
  figure.append(element("div.keys", {}, lines.map((line) => lineKey(line, line.label))));
  return figure;
}
