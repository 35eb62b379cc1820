// The two graphs side by side, one pair to a row. Only the rows in view exist, so a large model costs no more.

const ROW = 36;
const GUTTER = 40;
const PAIRING = 136;

function nodeBox(node, side) {
  const outputs = node.open ? [] : regions.slice(node.start, node.end).flatMap((region) => region.outputs);
  const tag = outputs.length && html("span", { class: "tag", title: outputs.map(({ name }) => name).join(", ") }, "output");
  if (node.children) {
    const name = [html("b", {}, node.open ? "▾" : "▸"), tail("b", node.names[side] || "the model")];
    return html("div", { class: "node", title: node.names[side] }, name, muted(counted(node.end - node.start, "region")), tag);
  }
  const region = regions[node.start];
  const place = mainCall(region, side);
  if (!place) return html("div", { class: "node empty" }, region.a.length + region.b.length ? "no call" : "the output");
  const more = region[side].length > 1 ? ` +${region[side].length - 1}` : "";
  const title = `${place.module} ${place.op} ${place.location}`.trim();
  const name = html("b", { class: side in region.blamed ? "blamed" : null }, operation(place) + more);
  return html("div", { class: "node", title }, name, tail("span", place.module, "muted"), tag);
}

function pairing(node) {
  const size = node.end - node.start;
  const members = regions.slice(node.start, node.end);
  const gap = node.state === "agrees" ? largest(members.filter(inheritsGap).map(({ drift }) => drift)) : null;
  if (gap !== null) {
    const title = "It agrees on equal input. The gap comes from earlier regions.";
    return html("div", { class: "pairing apart", title }, `inherits a gap of ${shortNumber(gap)}`);
  }
  const ofModule = { agrees: "agree", fault: "differ", doubt: "not judged", ignored: "ignored" }[node.state];
  const words = node.children
    ? `${node.count === size ? "all" : node.count} ${ofModule}${node.count === 1 && ["agrees", "fault"].includes(node.state) ? "s" : ""}`
    : resultName(regions[node.start]);
  return html("div", { class: "pairing" }, mark(node.state), words);
}

/** An open module leaves the results to its rows, unless the search has hidden some that differ. */
function hiddenFaults(node, wanted) {
  const count = node.open ? regions.slice(node.start, node.end).filter((x) => x.state === "fault" && !wanted[x.index]).length : 0;
  const title = "The search hides them. Press n for the next one.";
  return count && html("div", { class: "pairing hiding", title }, mark("fault"), `${count} hidden differ${count === 1 ? "s" : ""}`);
}

function rowElement(node, row, isActive, wanted) {
  const attributes = {
    id: `row-${row}`,
    class: `row ${node.state}`,
    style: `top:${row * ROW}px;height:${ROW}px;--depth:${Math.min(node.depth, 6)}`,
    role: "treeitem",
    "aria-level": node.depth + 1,
    "aria-selected": isActive,
    "aria-expanded": node.children ? node.open : null,
    "data-row": row,
  };
  return html("div", attributes, nodeBox(node, "a"), hiddenFaults(node, wanted) || pairing(node), PAIRED && nodeBox(node, "b"));
}

/** An edge between neighbours is a straight line. A longer one bends round the outer edge of its graph. */
function edgePath([from, to], side, rows, width) {
  const [top, bottom] = [from, to].map((row) => (row + 0.5) * ROW);
  const outer = (x) => (side === "a" ? x : width - x);
  const middle = outer(GUTTER + (width - 2 * GUTTER - PAIRING) / (2 * SIDES.length));
  if (to === from + 1) return `M${middle},${top}V${bottom - 12}m-3,-4l3,4l3,-4`;
  const lane = outer(GUTTER - Math.min(GUTTER - 6, 4 + 6 * Math.log2(to - from)));
  const end = (row) => outer(GUTTER + (side === "a" ? 10 * Math.min(rows[row].depth, 6) : 0));
  const inwards = side === "a" ? 1 : -1;
  const arrow = `m${-5 * inwards},-3l${5 * inwards},3l${-5 * inwards},3`;
  const bend = lane + 6 * inwards;
  return `M${end(from)},${top + 4}H${bend}Q${lane},${top + 4} ${lane},${top + 10}V${bottom - 10}Q${lane},${bottom - 4} ${bend},${bottom - 4}H${end(to)}${arrow}`;
}

class Graphs {
  constructor(host) {
    this.host = host;
    this.canvas = host.appendChild(html("div", { role: "none" }));
    this.tree = moduleTree();
    this.search = document.getElementById("search");
    this.troubled = document.getElementById("troubled");
    this.filter();

    for (const control of [this.search, this.troubled]) control.addEventListener("input", () => this.filter());
    this.search.addEventListener("keydown", (event) => {
      if (event.isComposing || !["Enter", "ArrowDown"].includes(event.key) || !this.wanted.includes(true)) return;
      event.preventDefault();
      const found = regions.filter(({ index }) => this.wanted[index]);
      selection.set((found.find(({ state }) => state === "fault") ?? found[0]).index);
      host.focus();
    });
    document.getElementById("fold").addEventListener("click", () => this.setOpen(this.tree.modules, false));
    document.getElementById("unfold").addEventListener("click", () => this.setOpen(this.tree.modules, true));
    host.addEventListener("scroll", () => this.draw());
    onResize(host, () => (this.wasHidden ? this.scrollTo(this.active) : this.draw()));
    host.addEventListener("keydown", (event) => isPlainKey(event) && this.onKey(event));
    host.addEventListener("click", (event) => {
      const node = this.rows[event.target.closest(".row")?.dataset.row];
      if (node) this.activate(node, { toggle: true });
    });
  }

  filter() {
    const matches = search(this.search.value);
    const agrees = (region) => region.state === "agrees" && !inheritsGap(region);
    this.wanted = regions.map((region) => matches[region.index] && !(this.troubled.checked && agrees(region)));
    const count = this.wanted.filter(Boolean).length;
    const all = counted(regions.length, "region");
    document.getElementById("count").textContent = count < regions.length ? `${count} of ${all}` : all;
    const found = this.tree.modules.filter((node) => this.wanted.slice(node.start, node.end).includes(true));
    this.setOpen(count < regions.length ? found : [], true);
  }

  setOpen(modules, open) {
    for (const node of modules) node.open = open;
    this.rows = visibleRows(this.tree.roots, this.wanted);
    this.edges = Object.fromEntries(SIDES.map((side) => [side, edgesByRow(this.rows, side)]));
    this.host.classList.toggle("nothing", !this.rows.length);
    this.canvas.style.height = `${this.rows.length * ROW}px`;
    while (this.active?.parent && !this.rows.includes(this.active)) this.active = this.active.parent;
    this.draw();
  }

  /** Follows the selection, whoever changed it, even to a region that is folded away or filtered out. */
  reveal(index) {
    if (!this.wanted[index]) {
      [this.search.value, this.troubled.checked] = ["", false];
      this.filter();
    }
    const leaf = this.tree.leaves[index];
    const closed = [];
    for (let node = leaf.parent; node; node = node.parent) if (!node.open) closed.push(node);
    if (closed.length) this.setOpen(closed, true);
    this.scrollTo(leaf);
  }

  activate(node, { toggle = false } = {}) {
    if (!node.children) return selection.set(node.start);
    if (toggle) this.setOpen([node], !node.open);
    this.scrollTo(node);
  }

  scrollTo(node) {
    this.active = node;
    const top = this.rows.indexOf(node) * ROW;
    const { scrollTop, clientHeight } = this.host;
    this.wasHidden = !clientHeight;
    const [above, below] = [scrollTop - top, top + ROW - scrollTop - clientHeight];
    if (Math.max(above, below) > ROW) this.host.scrollTop = top - clientHeight / 2;
    else this.host.scrollTop += Math.max(below, 0) - Math.max(above, 0);
    this.draw();
  }

  onKey(event) {
    const row = this.rows.indexOf(this.active);
    const node = this.rows[row];
    const page = Math.floor(this.host.clientHeight / ROW);
    const go = (target) => this.activate(this.rows[Math.min(this.rows.length - 1, Math.max(0, target))]);
    const jump = () => selection.set(troubledNeighbours(regions.map(({ state }) => state), selection.index)[event.key]);
    const toggle = () => node && this.activate(node, { toggle: true });
    const action = {
      ArrowDown: () => go(row + 1),
      ArrowUp: () => go(row - 1),
      PageDown: () => go(row + page),
      PageUp: () => go(row - page),
      Home: () => go(0),
      End: () => go(Infinity),
      ArrowRight: () => node?.children && (node.open ? go(row + 1) : toggle()),
      ArrowLeft: () => (node?.children && node.open ? toggle() : node?.parent && this.activate(node.parent)),
      Enter: toggle,
      " ": toggle,
      n: jump,
      p: jump,
    }[event.key];
    if (!action || !this.rows.length) return;
    event.preventDefault();
    action();
  }

  draw() {
    const { scrollTop, clientHeight, clientWidth: width } = this.host;
    const first = Math.max(0, Math.floor(scrollTop / ROW) - 8);
    const last = Math.min(this.rows.length, Math.ceil((scrollTop + clientHeight) / ROW) + 8);
    const active = this.rows.indexOf(this.active);
    const paths = SIDES.map((side) =>
      [...new Map(this.edges[side].slice(first, last).flatMap((edges) => [...edges])).values()].map((edge) =>
        svg("path", { d: edgePath(edge, side, this.rows, width), class: edge.includes(active) ? "near" : null }),
      ),
    );
    const [top, height] = [first * ROW, Math.max(0, last - first) * ROW];
    const frame = { width, height, viewBox: `0 ${top} ${width} ${height}`, style: `top:${top}px` };
    this.canvas.replaceChildren(
      ...this.rows.slice(first, last).map((node, offset) => rowElement(node, first + offset, node === this.active, this.wanted)),
      svg("svg", { ...frame, class: "edges", "aria-hidden": true }, paths),
    );
    if (active >= first && active < last) this.host.setAttribute("aria-activedescendant", `row-${active}`);
    else this.host.removeAttribute("aria-activedescendant");
  }
}
