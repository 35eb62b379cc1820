// The regions as a tree of modules, and the rows of it that are in view.

const SMALL_MODEL = 40;
const modulePath = (place) => (place.module ? place.module.split(".") : []);

function commonPath(paths) {
  return paths.reduce((shared, path) => {
    const end = shared.findIndex((name, depth) => name !== path[depth]);
    return end < 0 ? shared : shared.slice(0, end);
  }, paths[0] ?? []);
}

/** The side with more structure gives the modules. A region where it has no call stays between its neighbours. */
function regionPaths() {
  const depth = (side) => total(regions.map((region) => (region[side].length ? modulePath(mainCall(region, side)).length : 0)));
  const side = depth("b") > depth("a") ? "b" : "a";
  const own = regions.map((region) => (region[side].length ? modulePath(mainCall(region, side)) : null));
  const before = [];
  own.forEach((path, index) => before.push(path ?? before[index - 1] ?? []));
  let after = [];
  for (let index = own.length - 1; index >= 0; index--) {
    if (own[index]) after = own[index];
    else own[index] = commonPath([before[index], after]);
  }
  return own;
}

/** What one side keeps in one module, the other may spread over several. */
function foldName(members, side) {
  const paths = members.filter((region) => region[side].length).map((region) => modulePath(mainCall(region, side)));
  const outermost = [...new Set(paths.map((path) => path[0]).filter(Boolean))];
  return commonPath(paths).join(".") || (outermost.length > 1 ? `${outermost[0]} to ${outermost.at(-1)}` : "");
}

/** A node covers the regions from `start` up to `end`. A module that runs twice, with others between, is two nodes. */
function moduleNodes(paths, start, end, level, parent) {
  const nodes = [];
  for (let first = start, next; first < end; first = next) {
    const name = paths[first][level];
    for (next = first + 1; name !== undefined && next < end && paths[next][level] === name; ) next++;
    const node = { start: first, end: next, parent, depth: parent ? parent.depth + 1 : 0 };
    const members = regions.slice(first, next);
    node.state = ["fault", "doubt", "agrees", "ignored"].find((state) => members.some((region) => region.state === state));
    if (members.length > 1) {
      node.children = moduleNodes(paths, first, next, commonPath(paths.slice(first, next)).length, node);
      node.open = regions.length <= SMALL_MODEL || node.state === "fault";
      node.count = members.filter((region) => region.state === node.state).length;
      node.names = Object.fromEntries(SIDES.map((side) => [side, foldName(members, side)]));
    }
    nodes.push(node);
  }
  return nodes;
}

function moduleTree() {
  const roots = moduleNodes(regionPaths(), 0, regions.length, 0, null);
  const descendants = (node) => [node, ...(node.children ?? []).flatMap(descendants)];
  const nodes = roots.flatMap(descendants);
  if (roots.length === 1) roots[0].open = true;
  return { roots, modules: nodes.filter((node) => node.children), leaves: nodes.filter((node) => !node.children) };
}

/** `wanted` says of each region whether it passes the search. */
function visibleRows(nodes, wanted) {
  return nodes
    .filter((node) => wanted.slice(node.start, node.end).includes(true))
    .flatMap((node) => (node.children && node.open ? [node, ...visibleRows(node.children, wanted)] : [node]));
}

/** For each row, the edges of one side's graph that start or end there. A folded module takes over its regions' edges. */
function edgesByRow(rows, side) {
  const rowOf = [];
  rows.forEach((node, row) => {
    if (!(node.children && node.open)) for (let index = node.start; index < node.end; index++) rowOf[index] = row;
  });
  const edges = rows.map(() => new Map());
  for (const region of regions) {
    for (const source of region.details?.[side].feeds ?? []) {
      const [from, to] = [rowOf[source], rowOf[region.index]];
      if (from < to) for (const row of [from, to]) edges[row].set(`${from} ${to}`, [from, to]);
    }
  }
  return edges;
}
