const hasCredit = (line) => "reward" in line || "bonus" in line;
const creditOf = (line) => (line.reward ?? 0) + (line.bonus ?? 0);
/** A credit to two decimals, or to two significant digits if it would read as zero. */
const signedCredit = (value) => signed(value, value && Math.abs(value) < 0.01 ? Math.min(1 - Math.floor(Math.log10(Math.abs(value))), 12) : 2);
const sharesOf = (part) => ["reward", "bonus"].filter((name) => name in part).map((name) => `${name} ${signedCredit(part[name])}`);

/** The background for a credit, given as a share from -1 to 1 of the largest in its diff. */
function creditShade(share) {
  const strength = share ? Math.round(8 + 37 * Math.abs(share)) : 0;
  return `color-mix(in srgb, var(${share < 0 ? "--blame" : "--credit"}) ${strength}%, transparent)`;
}

function diffLegend(withCredit) {
  const swatch = (name, shade, text) => element(name, { style: shade && `background: ${shade}` }, text);
  const credit = [
    element("b", {}, "Line credit"),
    swatch("span.swatch", creditShade(1), "above 0"),
    swatch("span.swatch", creditShade(-1), "below 0"),
    element("span", {}, "Strongest for the largest in a diff. A reward is the lines' share of the score, and a bonus is added to their advantage."),
    element("b", {}, "Without credit"),
  ];
  const plain = [swatch("span.swatch.added", false, "added"), swatch("span.swatch.removed", false, "removed")];
  return element("div.legend", {}, withCredit && credit, plain);
}

/** Where spans have credit, it takes the place of the usual colours. The span with the most is the darkest. */
function diffView(lines) {
  const most = Math.max(...lines.map((line) => Math.abs(creditOf(line))), 1e-12);
  const labelled = labelledLines(lines);
  const kinds = { " ": "same", "-": "removed", "+": "added", "@": "place" };
  const row = (line) =>
    element(
      `div.line.${kinds[line.sign]}`,
      { style: hasCredit(line) && `background: ${creditShade(creditOf(line) / most)}` },
      element("span.sign", {}, line.sign !== "@" && line.sign),
      element("code", {}, line.text),
      labelled.has(line) && element("span.credit", {}, sharesOf(line).join(", ")),
    );
  return element(labelled.size ? "div.diff.credited" : "div.diff", {}, lines.map(row));
}

/** The line of each span that shows its credit: the first that it adds or, if it adds none, the first that it removes. */
function labelledLines(lines) {
  const spans = [];
  lines.forEach((line, index) => {
    if (!hasCredit(line)) return;
    const previous = lines[index - 1];
    if (previous?.reward === line.reward && previous?.bonus === line.bonus) spans.at(-1).push(line);
    else spans.push([line]);
  });
  return new Set(spans.map((span) => span.find((line) => line.sign === "+") ?? span[0]));
}

/** Files with their line numbers. An excerpt has its own marks for those, where lines are left out. */
function codeView(files, isExcerpt) {
  const line = (text, index) =>
    element("div.line", {}, element("span.number", {}, !isExcerpt && index + 1), element("code", {}, text || " "));
  const file = ([path, text]) => [
    element("div.line.place", {}, element("span.sign", {}), element("code", {}, path)),
    text.replace(/\r?\n$/, "").split(/\r?\n/).map(line),
  ];
  return element("div.listing", {}, files.map(file));
}
