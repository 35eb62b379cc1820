// All that is known of the selected region.

const AUDITS = {
  clean: ["agrees", "agrees"],
  runtime: ["agrees", "agrees, but ONNX Runtime is off"],
  opaque: ["doubt", "no reference, so it was replayed"],
  exporter: ["doubt", "its export is wrong, so it was replayed"],
  precision: ["fault", "reduced precision"],
  kernel: ["fault", "differs"],
};
const MOST_CALLS = 40;

const auditOf = (call) => call.audit ?? "clean";
const hasReference = (call) => AUDITS[auditOf(call)][0] !== "doubt";
const largest = (numbers) => numbers.reduce((most, number) => (number === null ? most : Math.max(most, number)), null);
const auditExcess = (calls) => largest(calls.filter(hasReference).map(({ excess }) => magnitude(excess)));
const timesBound = (excess) => (excess ? ` ${shortNumber(excess)}\u00a0×\u00a0bound` : "");

/** A kernel's fault shows in an audit alone, so a region's own error is the largest of its three opinions. */
const ownError = (region) =>
  region.excess === null ? null : largest([region.excess, ...SIDES.map((side) => auditExcess(region.details?.[side].calls ?? []))]);

function opinion(name, state, words, excess, remark) {
  const verdict = html("span", { class: `opinion ${state}` }, `${report.marks[state]} ${words}`);
  const cell = html("td", {}, verdict, muted(timesBound(excess)), remark && html("p", { class: "muted" }, remark));
  return html("tr", {}, html("th", {}, name), cell);
}

function auditOpinion(region, side) {
  const name = `${side} against ONNX`;
  const { calls } = region.details[side];
  if (!calls.length) return opinion(name, "ignored", "no call");
  const severity = (call) => Object.keys(AUDITS).indexOf(auditOf(call));
  const worst = calls.reduce((most, call) => (severity(call) > severity(most) ? call : most));
  return opinion(name, ...AUDITS[auditOf(worst)], auditExcess(calls), worst.detail);
}

/** A region can be outside its bound and no finding, as when the next one undoes the difference. */
function boundOpinion(name, excess, state) {
  if (excess <= 1) return opinion(name, "agrees", "agree", excess);
  if (state === "doubt") return opinion(name, state, "not judged", excess);
  if (state === "fault") return opinion(name, state, "differ", excess);
  return opinion(name, "doubt", "differ", excess, "It is no finding: the difference does not carry on, or a note tells why.");
}

/** The region's own error is that of the two definitions, so it does not show a kernel that departs from its own. */
function forwardOpinion(region) {
  const name = PAIRED ? "a against b" : "against the reference";
  const state = stateIn("forward", region);
  if (!PAIRED || region.excess === null) {
    return opinion(name, state, state === "agrees" ? "agrees" : region.result, region.excess);
  }
  if (state !== "fault" || region.excess > 1) return boundOpinion(name, region.excess, state);
  const isKernel = ["kernel", "precision"].includes(region.result);
  return opinion(name, state, "differ", null, isKernel && "Their definitions agree.");
}

function opinions(region) {
  const gradient = magnitude(report.details.gradients[region.index]?.[0]);
  const buffers = magnitude(report.details.buffers[region.index]);
  const failed = (name, phase, excess) => hasFinding(region, phase) && opinion(name, "fault", "differ", excess > 1 && excess);
  return html(
    "table",
    { class: "opinions" },
    failed("their buffers", "state", buffers),
    failed("their updates", "step"),
    region.details && SIDES.map((side) => auditOpinion(region, side)),
    forwardOpinion(region),
    failed(PAIRED ? "their gradients" : "its gradients", "backward", gradient) ||
      (gradient !== null && boundOpinion("their gradients", gradient, stateIn("backward", region))),
    region.drift !== null &&
      html("tr", {}, html("th", {}, "recorded runs"), html("td", {}, `${shortNumber(region.drift)} apart, relative`)),
  );
}

function callList(region, side) {
  const details = region.details?.[side];
  const isBlamed = (position) => position === region.blamed[side];
  const shown = [...region[side].keys()].filter((position) => isBlamed(position) || position >= region[side].length - MOST_CALLS);
  const items = shown.map((position) => {
    const place = region[side][position];
    const differing = region.details?.twins.find((twins) => twins[side] === position)?.differing ?? [];
    const stated = Object.entries(report.details.arguments[details?.calls[position].arguments] ?? {});
    const codes = stated.map(([meaning, text]) =>
      differing.includes(meaning) ? html("code", { class: "differs" }, `≠ ${text}`) : html("code", {}, text),
    );
    const where = muted(` ${place.module} ${place.location}`);
    const tag = isBlamed(position) && html("span", { class: "tag" }, "blamed");
    return html("li", { class: tag ? "blamed" : null }, html("b", {}, place.op), where, " ", tag, html("div", {}, codes));
  });
  const earlier = region[side].length - items.length;
  return [
    html("h4", {}, html("span", { class: "side" }, side), ` ${counted(region[side].length, "call")} `, muted(details?.value)),
    html("ul", {}, earlier && html("li", { class: "muted" }, counted(earlier, "earlier call")), items),
  ];
}

function inspect(host, region) {
  const links = region.remarks.map(({ name, number }) =>
    html("button", { class: "link", "data-card": `${name}-${number}` }, `Read ${name} ${number}`),
  );
  const remark = region.reason ?? (region.phase === "forward" ? null : region.phase);
  const content = [
    html("h3", {}, mark(region.state), regionName(region)),
    html("p", {}, muted(`Region ${region.index}: ${resultName(region)}${remark ? ` (${remark})` : ""}. `), links),
    Object.keys(region.blamed).map((side) => {
      const place = mainCall(region, side);
      const line = muted(place.location.split("/").pop());
      return html("p", {}, "Blamed: ", html("span", { class: "side" }, side), ` ${operation(place)} `, line);
    }),
    region.outputs.length && html("p", {}, `The model returns this as ${region.outputs.map(({ name }) => name).join(", ")}.`),
    inheritsGap(region) &&
      html("p", {}, `It agrees on equal input, but the runs are ${shortNumber(region.drift)} apart. That comes from earlier regions.`),
    html("h4", {}, region.details ? "Opinions " : "Result ", region.details && muted("on equal input")),
    opinions(region),
    region.details?.error && errorProfile(region.details.error),
    SIDES.filter((side) => PAIRED || region[side].length).map((side) => callList(region, side)),
  ];
  host.replaceChildren(html("div", {}, content));
  host.scrollTop = 0;
}
