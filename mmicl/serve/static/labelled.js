// The tab of labelled examples.

import { bars, besideQuery, byId, figure, make, muted, percent } from "./elements.js";
import { hasRoom, Images } from "./images.js";
import { Panel } from "./panel.js";
import { server } from "./server.js";

const CLUTTER = /^(\.|__MACOSX$|Thumbs\.db$|desktop\.ini$)/;
const panel = new Panel("examples");
const queries = new Images(panel, byId("queries"), { field: "Queries", kind: "queries" });
/** Each has its `name` box and its `images`, and after a shuffle the name that it had `before`. */
const labels = [];

const hasImages = ({ images }) => images.items.length + images.waiting.length > 0;

function addLabel() {
  const field = `Label ${labels.length + 1}`;
  const name = make("input", { ariaLabel: field, placeholder: field, oninput: forgetShuffle });
  const element = make("div", { className: "images" }, name);
  const images = new Images(panel, element, { field, kind: "examples", noun: "images" });
  images.input.ariaLabel = `Add images to ${field.toLowerCase()}`;
  Object.assign(images.removeAll, { textContent: "Clear", ariaLabel: `Remove all images of ${field.toLowerCase()}` });
  byId("labels").append(element);
  labels.push({ name, images });
  return labels.at(-1);
}

/** Each folder that holds files becomes a label, or adds to the label of its name. */
function addFolders(chosen) {
  const parts = (file) => file.webkitRelativePath.split("/");
  const files = chosen.filter((file) => !parts(file).slice(1).some((part) => CLUTTER.test(part)));
  if (!hasRoom(panel, "examples", "Class folders", files)) return;
  const hasFolders = files.some((file) => parts(file).length > 2);
  for (const file of files.sort((a, b) => a.webkitRelativePath.localeCompare(b.webkitRelativePath))) {
    const inner = parts(file).slice(1, -1).join("/");
    if (!inner && hasFolders) {
      panel.notice(`Class folders: ${file.name} is in no class's folder. It was not added.`);
      continue;
    }
    const text = (inner || parts(file)[0]).normalize();
    const isBlank = (label) => !label.name.value && !hasImages(label);
    const label = labels.find(({ name }) => name.value === text) ?? labels.find(isBlank) ?? addLabel();
    label.name.value = text;
    label.images.add(file);
  }
}

function answerCard(answer, query) {
  const facts = `${query.file.name}\nConfidence ${percent(answer.confidence)}, familiarity ${answer.familiarity.toFixed(2)}`;
  const heading = answer.label ? make("h3", {}, answer.label) : make("h3", {}, make("i", {}, "None of these"));
  const key = answer.key.map(({ thumbnail, name, label, word }, number) =>
    figure(thumbnail, name, `image ${number}`, make("b", {}, label), word === label ? "" : `called “${word}”`),
  );
  const details = make(
    "details",
    {},
    make("summary", {}, "The model's own vote, and its prompt"),
    answer.vote.length ? bars(answer.vote) : make("p", {}, "The model's reply named no label."),
    make("div", { className: "key" }, ...key, figure(query.thumbnail, query.file.name, `image ${key.length}`, "the query")),
    make("pre", {}, answer.prompt),
  );
  const top = besideQuery(query, heading, muted(facts), answer.familiar ? "" : "It is unlike every example.");
  return make("article", {}, top, bars(answer.bars), details);
}

/** Ask with each label called `nameOf(label)`. `onAnswer` runs only if there is an answer. */
function classify(nameOf = ({ name }) => name.value, onAnswer = () => {}) {
  const fields = () => [
    ...labels.map((label) => ["label", nameOf(label)]),
    ...labels.flatMap(({ images }, row) => images.fields(`examples-${row}`)),
    ...queries.fields("queries"),
  ];
  panel.ask("classify", fields, ({ answers, chosen }) => {
    onAnswer();
    return [...answers.map((answer, row) => answerCard(answer, queries.items[row])), muted(chosen)];
  });
}

/** Every label that has images takes another's name, so an answer that follows them must change. */
function shuffle() {
  const used = labels.filter((label) => label.name.value.trim() && hasImages(label));
  const names = [...new Set(used.map(({ name }) => name.value.trim()))];
  if (names.length < 2) return panel.fail("Examples: shuffling needs two labels here, each with an image.");
  const next = ({ name }) => names[(names.indexOf(name.value.trim()) + 1) % names.length];
  const rename = () => {
    for (const label of used) {
      label.before ??= label.name.value;
      label.name.value = next(label);
    }
    byId("restore").hidden = false;
  };
  classify((label) => (used.includes(label) ? next(label) : label.name.value), rename);
}

function forgetShuffle() {
  for (const label of labels) delete label.before;
  byId("restore").hidden = true;
}

addLabel();
addLabel();
byId("served").hidden = !server.examples;
byId("served").textContent = `Leave these empty to use the server's ${server.examples} examples of ${server.labels} labels.`;
byId("add-label").onclick = () => addLabel().name.focus();
byId("classify").onclick = () => classify();
byId("shuffle").onclick = shuffle;
byId("restore").onclick = () => {
  for (const { name, before } of labels) name.value = before ?? name.value;
  forgetShuffle();
  panel.clear();
};
byId("folder").onchange = ({ target }) => {
  addFolders([...target.files]);
  target.value = "";
};
