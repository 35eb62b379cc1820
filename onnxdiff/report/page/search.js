// Which regions a search finds. All its words must fit one call, so that "layer 1 attn" names one module.

const isNumber = (word) => /^\d+$/.test(word);

/** Modules go by short names, and people search for the long ones. */
const SPELT_OUT = { attn: "attention", emb: "embedding", embed: "embedding", conv: "convolution", proj: "projection" };
const spelt = (module) => module.split(/[^a-z]+/).map((word) => (Object.hasOwn(SPELT_OUT, word) ? SPELT_OUT[word] : ""));

const searched = regions.map((region) => {
  const said = region.remarks.map(({ words }) => words);
  const shared = [resultName(region), ...region.outputs.map(({ name }) => `output ${name}`), ...said].join(" ");
  const places = [...region.a, ...region.b];
  return (places.length ? places : [{ module: "", op: "", location: "" }]).map(({ module, op, location }) => ({
    module: module.toLowerCase(),
    location: location.toLowerCase(),
    text: [shared, module, ...spelt(module.toLowerCase()), op, location].join(" ").toLowerCase(),
  }));
});

/** A number counts modules, and means a line only as in "net.py:12". 1 finds neither 10 nor 21. */
function wordTest(word, before) {
  const literal = (text) => text.replace(/[.*+?^${}()|[\]\\]/g, "\\$&");
  const end = /\d$/.test(word) ? "(?!\\d)" : "";
  const start = !isNumber(word) ? "" : before ? `${literal(before)}[a-z]*[._]?` : "(?<!\\d)";
  const pattern = new RegExp(start + literal(word) + end);
  const field = isNumber(word) ? "module" : /:\d+$/.test(word) ? "location" : "text";
  return (call) => pattern.test(call[field]);
}

/** A number belongs to the word before it, unless that finds nothing. */
function search(query) {
  const [, name, number] = query.toLowerCase().match(/^\s*(region|finding|note)\s*(\d+)\s*$/) ?? [];
  if (name === "region") return regions.map(({ index }) => index === Number(number));
  if (name) return regions.map(({ remarks }) => remarks.some((x) => x.name === name && x.number === Number(number)));
  const words = query.toLowerCase().split(/\s+/).filter(Boolean);
  const found = (tests) => searched.map((calls) => calls.some((call) => tests.every((test) => test(call))));
  const strict = found(words.map((word, index) => wordTest(word, words[index - 1])));
  return strict.includes(true) ? strict : found(words.map((word) => wordTest(word)));
}
