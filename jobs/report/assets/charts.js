const WIDTH = 380, HEIGHT = 200, LEFT = 46, TOP = 10, BOTTOM = HEIGHT - 34;

/** Maps the values' range to pixels, with round ticks. */
function axis(values, start, end, leastGap = 0) {
  let [low, high] = [Math.min(...values), Math.max(...values)];
  if (high - low <= 1e-9 * Math.abs(high)) [low, high] = [low - (Math.abs(low) || 1), high + (Math.abs(high) || 1)];
  const unit = 10 ** Math.floor(Math.log10((high - low) / 5));
  const gap = Math.max(unit * [1, 2, 5, 10].find((factor) => factor * unit >= (high - low) / 5), leastGap);
  const [first, last] = [Math.floor(low / gap + 1e-9), Math.ceil(high / gap - 1e-9)];
  const ticks = Array.from({ length: last - first + 1 }, (_, index) => Number(((first + index) * gap).toPrecision(12)));
  return { ticks, at: (value) => start + ((value / gap - first) / (last - first)) * (end - start) };
}

/**
 * A line has `label`, `colour`, `xs` and `ys`, and may have `intervals`.
 * One that `isRate` is drawn from 0% to 100%: on the right, if others use the left.
 */
function chart(title, xLabel, lines) {
  const plain = lines.filter((line) => !line.isRate);
  const hasBoth = plain.length > 0 && plain.length < lines.length;
  const right = WIDTH - (hasBoth ? 40 : 14);
  const x = axis(lines.flatMap((line) => line.xs), LEFT, right, xLabel === "step" ? 1 : 0);
  const rates = { ...axis([0, 1], BOTTOM, TOP), say: (value) => `${Math.round(100 * value)}%` };
  const left = plain.length ? { ...axis(plain.flatMap((line) => line.ys), BOTTOM, TOP), say: String } : rates;
  const text = (across, down, anchor, content) => element("text", { x: across, y: down, "text-anchor": anchor }, content);
  const tick = (value) => (left.say(value).length > 6 ? brief(value) : left.say(value));
  const frame = [
    left.ticks.map((value) => element("line.rule", { x1: LEFT, x2: right, y1: left.at(value), y2: left.at(value) })),
    left.ticks.map((value) => text(LEFT - 6, left.at(value) + 4, "end", tick(value))),
    hasBoth && rates.ticks.map((value) => text(right + 6, rates.at(value) + 4, "start", rates.say(value))),
    x.ticks.map((value) => text(x.at(value), BOTTOM + 16, "middle", value)),
    text((LEFT + right) / 2, HEIGHT - 3, "middle", xLabel),
  ];
  const drawn = lines.map((line) => drawLine(line, x, line.isRate ? rates : left));
  const readout = element("div.readout", {});
  const cursor = element("line.cursor", { y1: TOP, y2: BOTTOM, x1: -1, x2: -1 });
  const onmousemove = (event) => {
    const box = event.currentTarget.getBoundingClientRect();
    const across = ((event.clientX - box.left) / box.width) * WIDTH;
    for (const end of ["x1", "x2"]) cursor.setAttribute(end, across);
    readout.classList.toggle("left", across > WIDTH / 2);
    readout.replaceChildren(...lines.map((line) => nearestPoint(line, (value) => Math.abs(x.at(value) - across))));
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
    element("polyline", { points: points.join(" ") }),
    line.intervals?.map(whisker),
    points.length <= 12 && points.map(([cx, cy]) => element("circle", { cx, cy, r: 2 })),
  );
}

function nearestPoint(line, distance) {
  const distances = line.xs.map(distance);
  const index = distances.indexOf(Math.min(...distances));
  const value = (line.isRate ? percent : brief)(line.ys[index]);
  return key(line.colour, `${line.label}: ${value} at ${brief(line.xs[index])}`);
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
