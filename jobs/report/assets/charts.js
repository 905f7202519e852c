const WIDTH = 380, HEIGHT = 200, TOP = 10, BOTTOM = HEIGHT - 37, LETTER_WIDTH = 7.7;

/** Maps the values' range to pixels, with round ticks. */
function axis(values, start, end, leastGap = 0) {
  let [low, high] = [Math.min(...values), Math.max(...values)];
  if (high - low <= 1e-9 * Math.abs(high)) [low, high] = [low - Math.abs(low), high + (Math.abs(high) || 1)];
  const unit = 10 ** Math.floor(Math.log10((high - low) / 5));
  const gap = Math.max(unit * [1, 2, 5, 10].find((factor) => factor * unit >= (high - low) / 5), leastGap);
  const [first, last] = [Math.floor(low / gap + 1e-9), Math.ceil(high / gap - 1e-9)];
  const ticks = Array.from({ length: last - first + 1 }, (_, index) => Number(((first + index) * gap).toPrecision(12)));
  return { ticks, at: (value) => start + ((value / gap - first) / (last - first)) * (end - start) };
}

const widthOf = (labels) => LETTER_WIDTH * Math.max(...labels.map((label) => label.length + label.endsWith("%") / 2));

/** Exact labels for round ticks, with an exponent where that is much shorter. */
function tickLabels(ticks) {
  const [plain, short] = [ticks.map(String), ticks.map((value) => (value ? value.toExponential().replace("+", "") : "0"))];
  return widthOf(plain) > Math.max(widthOf(short), 6 * LETTER_WIDTH) || plain.join().includes("e") ? short : plain;
}

/** Rounds evenly spaced values to as few digits as keep them well apart. */
function roundedLabels(values) {
  const unit = 10 ** Math.floor(Math.log10(Math.abs(values[1] - values[0]) / 5));
  return tickLabels(values.map((value) => Number((Math.round(value / unit) * unit).toPrecision(12))));
}

/**
 * A line has `label`, `colour`, `xs` and `ys`. It may have a `dash` pattern, `intervals`, and a way to `say` a value.
 * A chart that `isRate` spans at least 0% to 100%. `onTheRight` converts its values for a second axis.
 */
function chart(title, xLabel, lines, { isRate = false, onTheRight = null } = {}) {
  const y = axis([...lines.flatMap((line) => line.ys), ...(isRate ? [0, 1] : [])], BOTTOM, TOP);
  const leftLabels = isRate ? y.ticks.map((value) => (value < 0 || value > 1 ? "" : `${Math.round(100 * value)}%`)) : tickLabels(y.ticks);
  const rightLabels = onTheRight ? roundedLabels(y.ticks.map(onTheRight)) : [""];
  const xAxis = (start, end) => axis(lines.flatMap((line) => line.xs), start, end, xLabel === "step" ? 1 : 0);
  const xLabels = tickLabels(xAxis(0, 1).ticks);
  const margin = (labels) => Math.max(widthOf(labels) + 8, widthOf(xLabels) / 2 + 2);
  const [left, right] = [margin(leftLabels), WIDTH - margin(rightLabels)];
  const x = xAxis(left, right);
  const stride = Math.ceil((widthOf(xLabels) + 6) / (x.at(x.ticks[1]) - left));
  const text = (name, across, down, anchor, content) => content && element(name, { x: across, y: down, "text-anchor": anchor }, content);
  const frame = [
    y.ticks.map((value) => element("line.rule", { x1: left, x2: right, y1: y.at(value), y2: y.at(value) })),
    leftLabels.map((label, index) => text("text.left", left - 6, y.at(y.ticks[index]) + 4, "end", label)),
    rightLabels.map((label, index) => text("text.right", right + 6, y.at(y.ticks[index]) + 4, "start", label)),
    xLabels.map((label, index) => index % stride === 0 && text("text.below", x.at(x.ticks[index]), BOTTOM + 17, "middle", label)),
    text("text", (left + right) / 2, HEIGHT - 5, "middle", xLabel),
  ];
  const drawn = lines.map((line) => drawLine(line, x, y));
  const readout = element("div.readout", {});
  const cursor = element("line.cursor", { y1: TOP, y2: BOTTOM, x1: -1, x2: -1 });
  const onmousemove = (event) => {
    const box = event.currentTarget.getBoundingClientRect();
    const across = ((event.clientX - box.left) / box.width) * WIDTH;
    for (const end of ["x1", "x2"]) cursor.setAttribute(end, across);
    readout.classList.toggle("left", across > WIDTH / 2);
    const distance = (value) => Math.abs(x.at(value) - across);
    readout.replaceChildren(...lines.map((line) => nearestPoint(line, distance, line.say ?? (isRate ? percent : brief))));
  };
  const attributes = { viewBox: `0 0 ${WIDTH} ${HEIGHT}`, role: "img", "aria-label": title, onmousemove };
  const picture = element("svg", attributes, frame, drawn, cursor);
  return element("figure", {}, element("figcaption", {}, title), picture, readout);
}

/** A curve as a line's points. Smoothed, each is the mean of those within a twentieth of the curve. */
function pointsOf({ steps, values }, isSmoothed) {
  const reach = isSmoothed ? Math.floor(values.length / 20) : 0;
  const near = values.map((_, index) => values.slice(Math.max(index - reach, 0), index + reach + 1));
  return { xs: steps, ys: near.map((own) => total(own) / own.length) };
}

function drawLine(line, x, y) {
  const points = line.xs.map((value, index) => [x.at(value), y.at(line.ys[index])]);
  const whisker = ([low, high], index) =>
    element("line.whisker", { x1: points[index][0], x2: points[index][0], y1: y.at(low), y2: y.at(high) });
  return element(
    "g",
    { stroke: line.colour, fill: line.colour },
    element("polyline", { points: points.join(" "), "stroke-dasharray": line.dash ?? "none" }),
    line.intervals?.map(whisker),
    points.length <= 12 && points.map(([cx, cy]) => element("circle", { cx, cy, r: 2 })),
  );
}

function nearestPoint(line, distance, say) {
  const distances = line.xs.map(distance);
  const index = distances.indexOf(Math.min(...distances));
  return lineKey(line, `${line.label}: ${say(line.ys[index])} at ${brief(line.xs[index])}`);
}

/** A piece of a line, in its colour and dash pattern, before some text. */
function lineKey({ colour: stroke, dash = "none" }, text) {
  const piece = element("line", { x1: 0, x2: 24, y1: 5, y2: 5, stroke, "stroke-dasharray": dash });
  return element("span.key", {}, element("svg", { width: 24, height: 10, "aria-hidden": true }, piece), text);
}

/** A rate and its interval, on a scale from 0% to 100%. */
function intervalBar({ value, interval: [low, high] }, shade) {
  return element(
    "div.scale",
    { style: `color: ${shade}` },
    element("span.range", { style: `left: ${100 * low}%; width: ${100 * (high - low)}%` }),
    element("span.point", { style: `left: ${100 * value}%` }),
  );
}
