const MAIN_METRICS = ["pass_rate", "reward", "kl", "entropy", "loss", "void", "leak", "reply_tokens", "logprob_gap"];

function curvesSection(runs) {
  const stages = stagesOf(runs);
  const rewarded = stages.filter((stage) => stage.curves.reward);
  const usual = (rewarded.length ? rewarded : stages).map((stage) => stage.label);
  const labels = new Set(address.fields.has("curve") ? address.fields.getAll("curve") : usual);
  const charts = element("div.charts", {});

  function draw() {
    const shown = stages.filter((stage) => labels.has(stage.label));
    const present = distinct(shown.flatMap((stage) => Object.keys(stage.curves)));
    const main = MAIN_METRICS.filter((name) => present.includes(name));
    const lines = (name) =>
      shown.filter((stage) => stage.curves[name]).map((stage) => ({ ...stage, ...pointsOf(stage.curves[name], !chosen("raw")) }));
    const names = chosen("metrics") ? distinct([...main, ...present.sort()]) : main;
    charts.replaceChildren(...names.map((name) => chart(name, "step", lines(name))));
  }

  const choose = (changes) => {
    remember(changes);
    draw();
  };
  const choices = stages.map((stage) =>
    checkbox(lineKey(stage, stage.label), labels.has(stage.label), (isOn) => {
      labels[isOn ? "add" : "delete"](stage.label);
      choose({ curve: labels.size ? [...labels] : [""] });
    }),
  );
  const switches = [
    checkbox("smoothed", !chosen("raw"), (isOn) => choose({ raw: !isOn && "yes" })),
    checkbox("every metric", Boolean(chosen("metrics")), (isOn) => choose({ metrics: isOn && "all" })),
  ];
  const controls = element("div.controls", {}, choices, element("span.aside", {}, switches));
  draw();
  const note = [
    "On the training tasks. In a long stage, each point is the mean of neighbouring steps.",
    stages.some((stage) => stage.audit) &&
      " The reward is that of all samples, and the pass rate that of the tested ones. To compare the two, see the next section.",
  ];
  return stages.length > 0 && section("Curves", note, controls, charts);
}
