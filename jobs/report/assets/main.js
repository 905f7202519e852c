async function readContent() {
  const letters = atob(document.getElementById("content").textContent);
  const bytes = new Uint8Array(letters.length).map((_, index) => letters.charCodeAt(index));
  return new Response(new Blob([bytes]).stream().pipeThrough(new DecompressionStream("gzip"))).json();
}

const runs = await readContent();
const makers = [ratesSection, curvesSection, learnedSection, timeSection, settingsSection, samplesSection];
const sections = makers.map((make) => make(runs)).filter(Boolean);
const names = runs.map((run) => run.name).join(", ");
document.title = `${names} · RepairGym`;
document.querySelector("h1").append(element("span", {}, names));
document.querySelector("nav").append(...sections.map(({ id, firstChild }) => element("a", { href: `#${id}` }, firstChild.textContent)));
document.querySelector("main").replaceChildren(...sections);
