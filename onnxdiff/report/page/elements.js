// The report, and how it is put into words and elements. Strings only ever become text nodes.

const report = JSON.parse(document.getElementById("data").textContent);
const SIDES = Object.keys(report.sides);
const PAIRED = SIDES.length > 1;

function filled(node, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (value != null) node.setAttribute(name, value);
  }
  for (const child of children.flat(Infinity)) {
    if (child) node.append(child);
  }
  return node;
}

const html = (tag, attributes = {}, ...children) => filled(document.createElement(tag), attributes, children);
const svg = (tag, attributes = {}, ...children) =>
  filled(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);
const mark = (state) => html("span", { class: `mark ${state}`, "aria-hidden": true }, report.marks[state]);
const muted = (text) => html("span", { class: "muted" }, text);
/** Text that loses its start, and not its end, where there is no room. */
const tail = (tag, text, style = "") => html(tag, { class: `tail ${style}` }, html("bdi", {}, text));

/** JSON spells what is not finite as a string. NaN counts as the worst there is. */
const magnitude = (number) => (typeof number === "string" ? Infinity : (number ?? null));

function shortNumber(number) {
  if (number === null) return "not measured";
  if (number === Infinity) return "∞";
  if (number !== 0 && (number < 0.01 || number >= 1e4)) return number.toExponential(1).replace("e+", "e");
  return String(Number(number.toPrecision(3)));
}

const counted = (count, noun) => `${count.toLocaleString("en")} ${noun}${count === 1 ? "" : "s"}`;
const power = (exponent) => (exponent === 0 ? "1" : `1e${exponent}`);
const operation = (place) => place.op.split(".").pop();
const resultName = (region) => (region.state === "agrees" ? "agrees" : region.result);
const total = (numbers) => numbers.reduce((sum, number) => sum + number, 0);
const isTroubled = (state) => state === "fault" || state === "doubt";

/** Where the keys `n` and `p` lead from a position. They stay there when nothing is left. */
function troubledNeighbours(states, current) {
  const next = states.findIndex((state, index) => index > current && isTroubled(state));
  const previous = states.findLastIndex((state, index) => index < current && isTroubled(state));
  return { n: next < 0 ? current : next, p: previous < 0 ? current : previous };
}

const regions = report.regions.map((region, index) => ({
  ...region,
  index,
  a: region.a.map((place) => report.places[place]),
  b: region.b.map((place) => report.places[place]),
  excess: magnitude(region.excess),
  drift: magnitude(region.drift),
  details: report.details.regions[index],
}));

/** The call that stands for one side of a region: the one that a finding blames, or the last that is no mere rearrangement. */
const mainCall = (region, side) =>
  region[side][region.blamed[side] ?? region.details?.twins.at(-1)?.[side]] ?? region[side].at(-1);

/** An output can differ though its own region agrees, by what came in from earlier regions. */
const inheritsGap = (region) => region.state === "agrees" && region.drift > 0 && region.outputs.some(({ differs }) => differs);
const hasFinding = (region, phase) => region.remarks.some((remark) => remark.name === "finding" && remark.phase === phase);

function regionName(region) {
  const place = mainCall(region, Object.keys(region.blamed)[0] ?? "a") ?? mainCall(region, "b");
  if (!place) return "the output";
  return place.module ? `${place.module} (${operation(place)})` : operation(place);
}

/** A fault of the gradient or the running statistics leaves the forward pass agreeing, and the other way round. */
const stateIn = (phase, region) =>
  region.state === "fault" && region.phase !== phase && !hasFinding(region, phase) ? "agrees" : region.state;

/** The one selected region. The plots, the graphs and the inspector all follow it. */
const selection = {
  index: 0,
  listeners: [],
  set(index) {
    this.index = index;
    for (const listener of this.listeners) listener(index);
  },
};

/** Drawing changes sizes, so it waits for the next frame: the browser reports an error otherwise. */
const onResize = (element, draw) => new ResizeObserver(() => requestAnimationFrame(draw)).observe(element);
const isPlainKey = (event) => !(event.ctrlKey || event.metaKey || event.altKey);
