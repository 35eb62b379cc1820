// A region's error as a histogram and as maps. report/profile.py describes the characters that encode both.

const LEVELS = "abcdefghijklmnopqrstuvwxyz";
const isOutside = (code) => code === "!" || code !== code.toLowerCase();
const levelOf = (code) => (code === "!" ? LEVELS.length - 1 : LEVELS.indexOf(code.toLowerCase()));

/** Hatching sets apart what is outside its bound, without the help of colour. */
function hatched(box, opacity = 1) {
  return [
    svg("rect", { ...box, class: "outside", "fill-opacity": opacity }),
    svg("rect", { ...box, fill: "url(#hatch)" }),
  ];
}

function histogram({ counts, top }) {
  const [width, base, left] = [360, 76, 14];
  const lowest = Object.keys(counts).filter((code) => code !== ".").map(levelOf);
  const first = Math.min(LEVELS.length - 10, ...lowest);
  const bars = [...LEVELS.slice(first)].map((code) => [counts[code] ?? 0, counts[code.toUpperCase()] ?? 0]);
  const step = (width - 2 * left) / bars.length;
  const tallest = Math.max(...bars.map(total));
  const height = (count) => count && Math.max(2, ((base - 14) * count) / tallest);
  const lowerEdge = (bar) => (top - bars.length + bar) / 2;
  const parts = bars.map(([within, outside], bar) => {
    const box = { x: left + bar * step + 1, width: step - 2 };
    const limit = shortNumber(10 ** lowerEdge(bar + 1));
    return svg(
      "g",
      {},
      svg("title", {}, `${counted(within + outside, "element")} up to ${limit}`),
      svg("rect", { ...box, class: "within", y: base - height(within), height: height(within) }),
      outside && hatched({ ...box, y: base - height(within) - height(outside), height: height(outside) }),
      within + outside === tallest &&
        svg("text", { x: box.x + box.width / 2, y: 10, "text-anchor": "middle" }, tallest.toLocaleString("en")),
    );
  });
  for (let bar = 0; bar <= bars.length; bar++) {
    if (lowerEdge(bar) % (bars.length > 16 ? 2 : 1) === 0) {
      parts.push(svg("text", { x: left + bar * step, y: base + 14, "text-anchor": "middle" }, power(lowerEdge(bar))));
    }
  }
  return svg(
    "svg",
    { class: "histogram", viewBox: `0 0 ${width} ${base + 18}`, width, role: "img", "aria-label": "Histogram of the error" },
    svg(
      "pattern",
      { id: "hatch", width: 5, height: 5, patternUnits: "userSpaceOnUse", patternTransform: "rotate(45)" },
      svg("path", { class: "hatch", d: "M2,0v5" }),
    ),
    svg("line", { class: "grid", x1: left, x2: width - left, y1: base, y2: base }),
    parts,
  );
}

function errorMap({ axes, rows: text }, shape) {
  const rows = text.split(" ");
  const [width, height] = [rows[0].length, rows.length].map((cells) => Math.min(24, 144 / cells));
  const cells = rows.map((row, y) =>
    [...row].map((code, x) => {
      if (code === ".") return null;
      const box = { x: x * width, y: y * height, width, height };
      const strength = Math.max(0, 1 - (LEVELS.length - 1 - levelOf(code)) / 6);
      if (isOutside(code)) return hatched(box, 0.35 + 0.65 * strength);
      return svg("rect", { ...box, class: "within", "fill-opacity": 0.08 + 0.92 * strength ** 2 });
    }),
  );
  const names = axes.map((axis) => `axis ${axis} (${shape[axis]})`);
  const caption = names.length > 1 ? `↓ ${names[0]}  → ${names[1]}` : `→ ${names[0]}`;
  const size = { width: rows[0].length * width + 2, height: rows.length * height + 2 };
  const picture = svg("svg", { ...size, role: "img", "aria-label": `Map of the error over ${names.join(" and ")}` }, cells);
  return html("figure", {}, picture, html("figcaption", {}, caption));
}

function errorProfile(error) {
  const { counts, bounded, shape } = error;
  const [seen, size] = [total(Object.values(counts)), shape.reduce((product, length) => product * length, 1)];
  const [equal, nonfinite] = [counts["."] ?? 0, counts["!"] ?? 0];
  const outside = total(Object.keys(counts).filter(isOutside).map((code) => counts[code]));
  const share = (count) => (count === seen ? "all" : count ? count.toLocaleString("en") : "none");
  const facts = [
    `${share(equal)} equal`,
    bounded && `${share(outside)} outside the bound${outside ? " (hatched)" : ""}`,
    nonfinite && `${nonfinite.toLocaleString("en")} NaN or Inf against a number`,
  ];
  const scope = `${seen < size ? "A sample of " : ""}${counted(seen, "element")}`;
  const inherited = !bounded && equal < seen ? " It is that of the recorded runs, with what came in from earlier regions." : "";
  return [
    html("h4", {}, bounded ? "Error on equal input " : "Forward gap ", muted("over the values' size")),
    html("p", { class: "muted" }, `${scope}: ${facts.filter(Boolean).join(", ")}.${inherited}`),
    equal + nonfinite < seen ? histogram(error) : null,
    error.maps.length && [
      html("h4", {}, "Where it lies ", muted("by each cell's worst element")),
      html("div", { class: "maps" }, error.maps.map((map) => errorMap(map, shape))),
      html("p", { class: "muted" }, "A stronger shade is a larger error."),
    ],
  ];
}
