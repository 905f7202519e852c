// Neither blue nor orange is among the first colours, because those mean credit.
const COLOURS = ["#7d5bd6", "#1e9e6a", "#c2409a", "#b08a00", "#12a2b8", "#d6453d", "#5f7f2a", "#2f6fdd", "#e0761b"];
const DASHES = ["none", "6 3", "1 3", "9 3 1 3", "3 3", "14 4"];
const NEUTRAL = "#7a8594";
const colour = (index) => COLOURS[index] ?? `hsl(${(index * 137.5) % 360} 55% 50%)`;
const trainedStages = (run) => run.stages.filter((stage) => stage.step !== undefined);

/**
 * Links each sample to its run and its task, and decides the colours for the whole page.
 * With several runs, a colour means a run and a dash pattern means a stage. With one, a colour means a stage.
 */
function prepare(runs) {
  const stages = runs.flatMap(trainedStages);
  const evaluated = runs.flatMap((run) => run.rates.map((rate) => rate.stage));
  const isAlone = runs.length === 1;
  const rewarded = stages.filter((stage) => stage.curves.reward).map((stage) => stage.name);
  const names = distinct([...rewarded, ...(isAlone ? evaluated : []), ...stages.map((stage) => stage.name)]);
  runs.forEach((run, index) => {
    run.colour = colour(index);
    run.isFinished = run.stages.every((stage) => stage.is_finished);
    run.lookOf = (stage) => ({
      label: isAlone ? stage : `${run.name} · ${stage}`,
      colour: isAlone ? colour(names.indexOf(stage)) : run.colour,
      dash: isAlone ? "none" : DASHES[names.indexOf(stage) % DASHES.length],
    });
    const statements = new Map(Object.entries(run.statements).map(([source, own]) => [source, new Map(Object.entries(own))]));
    for (const sample of run.samples) {
      sample.run = run.name;
      sample.runColour = !isAlone && run.colour;
      sample.statement = statements.get(sample.source)?.get(sample.task_id);
    }
  });
  return runs;
}

/** Every stage that took steps, with its label, colour and dash pattern. */
const stagesOf = (runs) => runs.flatMap((run) => trainedStages(run).map((stage) => ({ ...stage, ...run.lookOf(stage.name) })));
