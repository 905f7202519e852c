const MAIN_METRICS = ["pass_rate", "reward", "kl", "entropy", "loss", "void", "leak", "reply_tokens", "logprob_gap"];

function curvesSection(runs) {
  const stages = stagesOf(runs);
  const rewarded = stages.filter((stage) => stage.curves.reward);
  const first = rewarded.length ? rewarded : stages;
  const shades = new Map(distinct([...first, ...stages]).map((stage, index) => [stage, colour(index)]));
  const chosen = new Set(first);
  const charts = element("div.charts", {});
  const view = { smoothed: true, "every metric": false };

  function draw() {
    const shown = stages.filter((stage) => chosen.has(stage));
    const present = distinct(shown.flatMap((stage) => Object.keys(stage.curves)));
    const main = MAIN_METRICS.filter((name) => present.includes(name));
    const lines = (name) =>
      shown
        .filter((stage) => stage.curves[name])
        .map((stage) => ({ label: stage.label, colour: shades.get(stage), ...pointsOf(stage.curves[name], view.smoothed) }));
    const names = view["every metric"] ? distinct([...main, ...present.sort()]) : main;
    charts.replaceChildren(...names.map((name) => chart(name, "step", lines(name))));
  }

  const choices = stages.map((stage) =>
    checkbox(key(shades.get(stage), stage.label), chosen.has(stage), (isOn) => {
      chosen[isOn ? "add" : "delete"](stage);
      draw();
    }),
  );
  const switches = Object.keys(view).map((name) =>
    checkbox(name, view[name], (isOn) => {
      view[name] = isOn;
      draw();
    }),
  );
  const controls = element("div.controls", {}, choices, element("span.aside", {}, switches));
  draw();
  const note = "On the training tasks. In a long stage, each point is the mean of neighbouring steps.";
  return stages.length > 0 && section("Curves", note, controls, charts);
}
