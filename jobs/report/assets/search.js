const SEARCH_HELP =
  "Search finds the samples that have every word in their task, code, reply or tests. " +
  'Quote a "whole phrase", and write id:NAME for the task with exactly that id.';

/** Turns a query into a test of a sample. Several ids match any of those tasks. */
function matcher(query) {
  const [ids, terms] = [[], []];
  for (const [, isId, phrase, word] of query.matchAll(/(id:)?(?:"((?:\\"|[^"])*)"?|(\S+))/g)) {
    const text = phrase?.replaceAll('\\"', '"') ?? word;
    if (isId) ids.push(text);
    else terms.push(text.toLowerCase());
  }
  const has = (sample, term) => taskText(sample.statement).includes(term) || sampleText(sample).includes(term);
  return (sample) => (!ids.length || ids.includes(sample.task_id)) && terms.every((term) => has(sample, term));
}

const queryForTask = (id) => (/[\s"]/.test(id) ? `id:"${id.replaceAll('"', '\\"')}"` : `id:${id}`);

function sampleText(sample) {
  if (sample.text === undefined) {
    const parts = [sample.task_id, sample.reply, sample.feedback, sample.message];
    for (const test of sample.tests) parts.push(test.name, test.message);
    for (const turn of sample.turns ?? []) parts.push(turn.reply, turn.observation);
    sample.text = parts.join("\n").toLowerCase();
  }
  return sample.text;
}

function taskText(statement) {
  if (!statement) return "";
  statement.text ??= [statement.description, ...statement.code.flat(), ...Object.values(statement.cases)].join("\n").toLowerCase();
  return statement.text;
}
