async function decode(text) {
  const letters = atob(text);
  const bytes = new Uint8Array(letters.length);
  for (let index = 0; index < letters.length; index++) bytes[index] = letters.charCodeAt(index);
  return prepare(await new Response(new Blob([bytes]).stream().pipeThrough(new DecompressionStream("gzip"))).json());
}

function draw() {
  const makers = [ratesSection, curvesSection, learnedSection, timeSection, settingsSection, changesSection, samplesSection];
  const sections = makers.map((make) => make(runs)).filter(Boolean);
  const names = runs.map((run) => run.name).join(", ");
  const titles = distinct(runs.map((run) => run.title));
  const title = titles.length === 1 ? `${names}: ${titles[0]}` : names;
  const numUnfinished = runs.filter((run) => !run.isFinished).length;
  const caution = numUnfinished > 0 && (runs.length > 1 ? `${numUnfinished} unfinished` : "Unfinished");
  document.title = [caution, title, "RepairGym"].filter(Boolean).join(" · ");
  const heading = element("h1", {}, "RepairGym", caution && element("span.badge.caution", {}, caution), element("span", {}, title));
  document.querySelector("h1").replaceWith(heading);
  const links = sections.map(({ id, firstChild }) => link("a", id, { sample: null, task: null }, firstChild.textContent));
  document.querySelector("nav").replaceChildren(...links);
  document.querySelector("main").replaceChildren(progressView(runs), ...sections);
}

function openAddress() {
  clearTimeout(scrolling);
  readAddress();
  draw();
  goToPlace();
}

const content = document.getElementById("content");
let [runs, scrolling] = [await decode(content.textContent), null];
history.scrollRestoration = "manual";
openAddress();
addEventListener("hashchange", openAddress);
addEventListener("scroll", () => {
  clearTimeout(scrolling);
  scrolling = setTimeout(rememberPlace, 150);
});
if (content.dataset.version) {
  keepCurrent(content.dataset.version, (later) => {
    runs = later;
    draw();
  });
}
