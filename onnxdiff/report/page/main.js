// Put the views on the page, and tie them to the selection.

const byId = (id) => document.getElementById(id);
/** What had the focus before each jump. The browser restores only the scrolling. */
const origins = [];
window.addEventListener("popstate", ({ state }) => {
  if (regions[state?.region]) selection.set(state.region);
  origins[state?.origin]?.focus({ preventScroll: true });
});

/** Each jump is an entry of the history, so that Back returns from it. A notebook's history is not ours to fill. */
function goTo(section, control = section, region = selection.index) {
  if (window === window.top) {
    history.replaceState({ origin: origins.push(document.activeElement) - 1, region: selection.index }, "");
    history.pushState({ region }, "");
  }
  control.focus({ preventScroll: true });
  section.scrollIntoView({ block: "start" });
}

const openExplorer = () => goTo(byId("explorer"), byId("tree"));

function plotRegions(host, states, panels) {
  const name = (index) => `Region ${index}, ${regionName(regions[index])}`;
  const onPick = (index) => selection.set(index);
  selection.listeners.push(plot(host, { panels, states, name, onPick, onOpen: openExplorer }));
}

function plotForward() {
  plotRegions(byId("forward"), regions.map((region) => stateIn("forward", region)), [
    { title: "Own error", hint: "on equal input, over its bound: where a gap is born", hasBound: true, values: regions.map(ownError) },
    { title: "Accumulated difference", hint: "of the two runs, over the values' size: where it is magnified", values: regions.map(({ drift }) => drift) },
  ]);
}

function plotGradients() {
  const [excess, drift] = [0, 1].map((column) => report.details.gradients.map((row) => magnitude(row[column])));
  // The gradient of a region whose forward pass differs is not looked at.
  const skipped = (region) => region.state === "fault" && region.phase === "forward" && excess[region.index] === null;
  const states = regions.map((region) => (skipped(region) ? "doubt" : stateIn("backward", region)));
  plotRegions(byId("gradients"), states, [
    { title: "Own error", hint: "on equal input and upstream gradient, over its bound", hasBound: true, values: excess },
    { title: "Accumulated difference", hint: "of the weights' gradients; it flows from right to left", values: drift },
  ]);
}

function plotSteps() {
  const updates = report.steps.map((_, index) => magnitude(report.details.updates[index]));
  const state = ({ rounding }, index) => {
    if (updates[index] !== null) return updates[index] > 1 ? "fault" : "agrees";
    return rounding === null ? "doubt" : rounding ? "agrees" : "fault";
  };
  plot(byId("steps"), {
    panels: [
      { title: "Own error", hint: "of the update on equal weights and gradients, over its bound", hasBound: true, values: updates },
      { title: "Weight drift", hint: "when both models train freely", values: report.steps.map(({ drift }) => magnitude(drift)) },
    ],
    states: report.steps.map(state),
    name: (index) => `Step ${index + 1}`,
    firstNumber: 1,
  });
}

function listSections() {
  const buttons = [...document.querySelectorAll("section[id]")].map((section) => {
    section.tabIndex = -1;
    return html("button", { class: "link", "data-section": section.id }, section.querySelector("h2").textContent);
  });
  document.querySelector("nav").append(...buttons);
}

function explore() {
  const graphs = new Graphs(byId("tree"));
  selection.listeners.push((index) => graphs.reveal(index), (index) => inspect(byId("inspector"), regions[index]));
  selection.set((regions.find(({ state }) => state === "fault") ?? regions.find(({ state }) => isTroubled(state)) ?? regions[0]).index);
  document.addEventListener("keydown", (event) => {
    if (event.key !== "/" || event.target === byId("search") || !isPlainKey(event)) return;
    event.preventDefault();
    goTo(byId("explorer"), byId("search"));
  });
}

/** Unlike `navigator.clipboard`, this also works in a notebook's frame and over plain HTTP. */
function copy(text) {
  const fill = (event) => {
    event.clipboardData.setData("text/plain", text);
    event.preventDefault();
  };
  document.addEventListener("copy", fill, { once: true });
  return document.execCommand("copy");
}

// Buttons stand in for links, which would leave the page inside a notebook's frame.
document.addEventListener("click", ({ target }) => {
  const { dataset } = target;
  if (dataset?.section) goTo(byId(dataset.section));
  if (dataset?.card) {
    const card = byId(dataset.card);
    card.open = true;
    goTo(card, card.querySelector("summary"));
  }
  if (dataset?.region) {
    goTo(byId("explorer"), byId("tree"), Number(dataset.region));
    selection.set(Number(dataset.region));
  }
  if (dataset?.copy) target.nextElementSibling.textContent = copy(dataset.copy) ? "Copied." : "The browser refused.";
  if (dataset?.more !== undefined) {
    target.closest(".folded").classList.remove("folded");
    target.nextElementSibling.focus({ preventScroll: true });
    target.remove();
  }
});

document.body.classList.add("running");
listSections();
if (byId("forward")) plotForward();
if (byId("gradients")) plotGradients();
if (byId("steps")) plotSteps();
if (regions.length) explore();
