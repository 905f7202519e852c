/** Statuses that say nothing about a repair. */
const UNJUDGED = ["not_run", "dropped", "executor_error"];
const hasFailed = (status) => status !== "passed" && !UNJUDGED.includes(status);

function badge(status) {
  const tone = status === "passed" ? "good" : hasFailed(status) ? "bad" : "none";
  return element(`span.badge.${tone}`, {}, status.replaceAll("_", " "));
}

const sides = (...parts) => element("div.sides", {}, parts.map((part) => element("div", {}, part)));

/** The diff, and the text that it was read from. */
function replyView(sample) {
  const { diff, feedback, reply, turns, unmatched, message } = sample;
  const author = feedback === undefined ? "The reply" : "The editor's reply";
  return [
    unmatched && element("pre.problem", {}, `Not applied${message && `: ${message}`}`),
    diff.length > 0 && diffView(diff),
    turns ? turnList(sample) : reply && element("details", { open: !diff.length }, element("summary", {}, author), element("pre", {}, reply)),
  ];
}

const feedbackView = ({ feedback }) => feedback !== undefined && [element("h4", {}, "Feedback"), element("p.feedback", {}, feedback)];

/** The task's description and code. If a patch did not apply, the code is open, with the files that it names first. */
function taskView({ statement, draft }, unmatched) {
  const files = draft ?? statement?.code ?? [];
  const isNamed = ([path]) => Number(unmatched?.includes(path) ?? 0);
  const title = draft ? "The code after the earlier rounds" : `The task's code${statement?.is_excerpt ? ", as its prompt showed it" : ""}`;
  const code = () => codeView(files.toSorted((a, b) => isNamed(b) - isNamed(a)), !draft && statement?.is_excerpt);
  return [
    statement?.description && [element("h4", {}, "Task"), element("p.statement", {}, statement.description)],
    files.length > 0
      ? foldedView(title, Boolean(unmatched), code)
      : unmatched && element("p.note", {}, "The folder does not hold this task's code."),
  ];
}

/** An agent's episode. A turn shows the reward or the bonus that went to its tokens, if any did. */
function turnList({ turns, ending }) {
  const item = (turn, index) =>
    element(
      "div.turn",
      {},
      element("h4", {}, [`Turn ${index + 1}`, ...sharesOf(turn)].join(" · ")),
      element("pre", {}, turn.reply),
      turn.observation && element("pre.observation", {}, turn.observation),
    );
  const summary = `${counted(turns.length, "turn")}, ended by: ${ending === "done" ? "submit" : ending}`;
  return element("details", { open: turns.length <= 6 }, element("summary", {}, summary), turns.map(item));
}

function testList({ tests, passed, total: all, message, statement, unmatched }) {
  const sourceOf = ({ name }) => (statement && Object.hasOwn(statement.cases, name) ? statement.cases[name] : name);
  const item = (test) =>
    element("li", {}, badge(test.status), element("div", {}, element("code", {}, sourceOf(test)), test.message && element("pre", {}, test.message)));
  const more = all - tests.length;
  return [
    tests.length > 0 && element("h4", {}, `Tests: ${passed} of ${all} pass${more > 0 ? `; ${count(more)} are not shown` : ""}`),
    message && !unmatched && element("pre.problem", {}, message),
    tests.length > 0 && element("ul.tests", {}, tests.map(item)),
  ];
}
