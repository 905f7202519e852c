const MAIN_METRICS = ["pass_rate", "reward", "kl", "entropy", "loss", "leak", "reply_tokens", "logprob_gap"];

function curvesSection(runs) {
  const stages = stagesOf(runs);
  const rewarded = stages.filter((stage) => stage.curves.reward);
  const first = rewarded.length ? rewarded : stages;
  const shades = new Map(distinct([...first, ...stages]).map((stage, index) => [stage, colour(index)]));
  const chosen = new Set(first);
  const charts = element("div.charts", {});
  let showsAll = false;

  function draw() {
    const shown = stages.filter((stage) => chosen.has(stage));
    const present = distinct(shown.flatMap((stage) => Object.keys(stage.curves)));
    const main = MAIN_METRICS.filter((name) => present.includes(name));
    const lines = (name) =>
      shown
        .filter((stage) => stage.curves[name])
        .map((stage) => {
          const { steps, values } = stage.curves[name];
          return { label: stage.label, colour: shades.get(stage), xs: steps, ys: values };
        });
    const names = showsAll ? distinct([...main, ...present.sort()]) : main;
    charts.replaceChildren(...names.map((name) => chart(name, "step", lines(name))));
  }

  const choices = stages.map((stage) =>
    checkbox(key(shades.get(stage), stage.label), chosen.has(stage), (isOn) => {
      chosen[isOn ? "add" : "delete"](stage);
      draw();
    }),
  );
  const everyMetric = checkbox("every metric", false, (isOn) => {
    showsAll = isOn;
    draw();
  });
  draw();
  const note = "On the training tasks. In a long stage, each point is the mean of neighbouring steps.";
  return stages.length > 0 && section("Curves", note, element("div.controls", {}, choices, everyMetric), charts);
}
