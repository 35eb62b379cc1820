// Which regions a search finds. All its words must fit one call, so that "layer 1 attn" names one module.

const isNumber = (word) => /^\d+$/.test(word);

const searched = regions.map((region) => {
  const shared = [resultName(region), ...region.outputs.map(({ name }) => `output ${name}`)].join(" ");
  const places = [...region.a, ...region.b];
  return (places.length ? places : [{ module: "", op: "", location: "" }]).map(({ module, op, location }) => ({
    module: module.toLowerCase(),
    text: [shared, module, op, location].join(" ").toLowerCase(),
  }));
});

/** A number counts modules, and means a line only as in "net.py:12". 1 finds neither 10 nor 21. */
function wordTest(word, before) {
  const literal = (text) => text.replace(/[.*+?^${}()|[\]\\]/g, "\\$&");
  const end = /\d$/.test(word) ? "(?!\\d)" : "";
  const start = !isNumber(word) ? "" : before ? `${literal(before)}[a-z]*[._]?` : "(?<!\\d)";
  const pattern = new RegExp(start + literal(word) + end);
  return (call) => pattern.test(isNumber(word) ? call.module : call.text);
}

/** A number belongs to the word before it, unless that finds nothing. */
function search(query) {
  const words = query.toLowerCase().split(/\s+/).filter(Boolean);
  const found = (tests) => searched.map((calls) => calls.some((call) => tests.every((test) => test(call))));
  const strict = found(words.map((word, index) => wordTest(word, words[index - 1])));
  return strict.includes(true) ? strict : found(words.map((word) => wordTest(word)));
}
