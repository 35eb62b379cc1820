// Panels with a logarithmic scale, stacked over one axis of regions or steps.

const PLOT = { left: 52, right: 12, title: 26, height: 112, shelf: 16, gap: 18, axis: 16 };

const SYMBOLS = {
  agrees: (x, y, r) => `M${x - r},${y}a${r},${r} 0 1 0 ${2 * r},0a${r},${r} 0 1 0 ${-2 * r},0`,
  ignored: (x, y) => `M${x - 4},${y}h8`,
  doubt: (x, y) => `M${x},${y - 5}l5,9h-10z`,
  fault: (x, y) => `M${x - 4},${y - 4}l8,8m0,-8l-8,8`,
};
const LEGEND = { agrees: "agrees", ignored: "ignored", doubt: "not judged", fault: "differs" };

/** A logarithm has no place for zero, infinity or a missing number, so each gets a shelf where it occurs. */
function logScale(values, top, hasBound) {
  const logs = values.filter((value) => value > 0 && value < Infinity).map(Math.log10);
  if (hasBound) logs.push(-1, 1);
  const low = logs.length ? Math.floor(logs.reduce((x, y) => Math.min(x, y))) : -8;
  const high = Math.max(Math.ceil(logs.reduce((x, y) => Math.max(x, y), low)), low + 2);
  const shelves = new Map();
  let start = top;
  if (values.includes(Infinity)) {
    shelves.set(Infinity, top);
    start += PLOT.shelf;
  }
  let bottom = start + PLOT.height;
  for (const value of [0, null]) {
    if (values.includes(value)) shelves.set(value, (bottom += PLOT.shelf));
  }
  const atPower = (exponent) => start + (PLOT.height * (high - exponent)) / (high - low);
  const stride = Math.ceil((high - low) / 6);
  const ticks = [...shelves].map(([value, y]) => [value === null ? "none" : shortNumber(value), y]);
  for (let exponent = Math.ceil(low / stride) * stride; exponent <= high; exponent += stride) {
    ticks.push([power(exponent), atPower(exponent)]);
  }
  return { y: (value) => shelves.get(value) ?? atPower(Math.log10(value)), ticks, bottom };
}

function drawPanel(panel, states, x, width, top) {
  const points = panel.values.map((value, index) => ({ value, index, state: states[index] }));
  const shown = points.filter(({ value, state }) => value !== null || (panel.hasBound && state !== "agrees"));
  const scale = logScale(shown.map(({ value }) => value), top + PLOT.title, panel.hasBound);
  const right = width - PLOT.right;
  const radius = states.length > 600 ? 1.2 : states.length > 120 ? 2 : 3;
  const across = (y, name) => svg("line", { class: name, x1: PLOT.left, x2: right, y1: y, y2: y });
  const parts = [
    svg("text", { class: "title", y: top + 13 }, panel.title, svg("tspan", { dx: 8 }, panel.hint)),
    scale.ticks.map(([label, y]) => [
      across(y, "grid"),
      svg("text", { x: PLOT.left - 8, y: y + 4, "text-anchor": "end" }, label),
    ]),
  ];
  if (panel.hasBound) {
    const [y, bound] = [top + PLOT.title, scale.y(1)];
    parts.push(
      svg("rect", { class: "beyond", x: PLOT.left, y, width: right - PLOT.left, height: bound - y }),
      across(bound, "bound"),
      svg("text", { x: right - 2, y: bound - 4, "text-anchor": "end" }, "bound"),
    );
  } else {
    const corners = shown.map(({ value, index }) => `${x(index)},${scale.y(value)}`);
    parts.push(svg("polyline", { class: "trace", points: corners.join(" ") }));
  }
  // One path for each state keeps thousands of points cheap.
  for (const [state, symbol] of Object.entries(SYMBOLS)) {
    const own = shown.filter((point) => point.state === state);
    const d = own.map(({ value, index }) => symbol(x(index), scale.y(value), radius)).join("");
    if (d) parts.push(svg("path", { class: `points ${state}`, d }));
  }
  return { parts, bottom: scale.bottom + PLOT.gap };
}

function legend(states) {
  return Object.entries(LEGEND)
    .filter(([state]) => states.includes(state))
    .map(([state, name]) => {
      const symbol = svg("path", { class: `points ${state}`, d: SYMBOLS[state](7, 7, 3) });
      return html("span", {}, svg("svg", { width: 14, height: 14 }, symbol), ` ${name}`);
    });
}

/** Calls `onPick` with the position that the user chose. Gives a function that moves the cursor. */
function plot(host, { panels: offered, states, name, firstNumber = 0, onPick, onOpen }) {
  const panels = offered.filter(({ values }) => values.some((value) => value !== null));
  if (!panels.length) {
    host.append(muted("Nothing was measured."));
    return () => {};
  }
  const last = states.length - 1;
  const label = `${host.closest("section").querySelector("h2").textContent}: ${panels.map(({ title }) => title).join(", ")}`;
  const area = html("div", { class: "plot", tabindex: 0, role: "slider", "aria-label": label, "aria-valuemin": 0, "aria-valuemax": last });
  const readout = html("output", { "aria-live": "off" });
  const cursor = svg("line", { class: "cursor", y1: PLOT.title - 4 });
  host.append(area, html("div", { class: "caption" }, readout, legend(states)));

  let [current, width] = [0, 0];
  const slot = () => (width - PLOT.left - PLOT.right) / states.length;
  const x = (index) => Math.round(10 * (PLOT.left + (index + 0.5) * slot())) / 10;
  const describe = (index) =>
    [name(index), ...panels.map(({ title, values }) => `${title.toLowerCase()}: ${shortNumber(values[index])}`)].join(" · ");

  function point(index) {
    if (width) filled(cursor, { x1: x(index), x2: x(index) }, []);
    readout.textContent = describe(index);
  }

  function moveTo(index) {
    point((current = index));
    filled(area, { "aria-valuenow": index, "aria-valuetext": readout.textContent }, []);
  }

  function draw() {
    // A notebook draws its frames while they are hidden, with no width.
    if (width === area.clientWidth || area.clientWidth < 2 * PLOT.left) return;
    width = area.clientWidth;
    let top = 0;
    const parts = panels.map((panel) => {
      const drawn = drawPanel(panel, states, x, width, top);
      top = drawn.bottom;
      return drawn.parts;
    });
    top -= 4;
    const least = Math.max(1, 64 / slot());
    const unit = 10 ** Math.floor(Math.log10(least));
    const stride = [1, 2, 5, 10].map((factor) => factor * unit).find((step) => step >= least);
    for (let index = 0; index <= last; index += stride) {
      parts.push(svg("text", { x: x(index), y: top + 8, "text-anchor": "middle" }, String(index + firstNumber)));
    }
    cursor.setAttribute("y2", top - 6);
    area.replaceChildren(svg("svg", { width: "100%", height: top + PLOT.axis, "aria-hidden": true }, cursor, parts));
    moveTo(current);
  }

  /** Where many regions share a pixel, the pointer snaps to one that does not agree. */
  function under(event) {
    const at = event.clientX - area.getBoundingClientRect().left;
    const nearest = Math.min(last, Math.max(0, Math.floor((at - PLOT.left) / slot())));
    if (states[nearest] !== "agrees") return nearest;
    const troubled = states.findIndex((state, index) => state !== "agrees" && Math.abs(x(index) - at) < 5);
    return troubled < 0 ? nearest : troubled;
  }

  const pick = onPick ?? moveTo;
  area.addEventListener("pointermove", (event) => point(under(event)));
  area.addEventListener("pointerleave", () => point(current));
  area.addEventListener("click", (event) => {
    pick(under(event));
    onOpen?.();
  });
  area.addEventListener("keydown", (event) => {
    const target = {
      ArrowLeft: current - 1,
      ArrowRight: current + 1,
      Home: 0,
      End: last,
      ...troubledNeighbours(states, current),
    }[event.key];
    if (event.key === "Enter") onOpen?.();
    if (target === undefined || !isPlainKey(event)) return;
    event.preventDefault();
    pick(Math.min(last, Math.max(0, target)));
  });
  draw();
  onResize(area, draw);
  return moveTo;
}
