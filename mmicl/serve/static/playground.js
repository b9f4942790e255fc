"use strict";

const byId = (id) => document.getElementById(id);

/** A new element. Strings among its children become text, never markup. */
function make(tag, properties = {}, ...children) {
  const element = Object.assign(document.createElement(tag), properties);
  element.append(...children);
  return element;
}

async function post(route, fields, signal) {
  const body = new FormData();
  for (const [name, value] of fields) body.append(name, value);
  const headers = byId("key").value ? { Authorization: `Bearer ${byId("key").value}` } : {};
  const reply = await fetch(`playground/${route}`, { method: "POST", body, headers, signal }).catch(() => {
    throw new Error("The server cannot be reached, or a file has changed since it was added.");
  });
  const record = await reply.json().catch(() => ({ detail: `The server failed with status ${reply.status}.` }));
  if (!reply.ok) throw new Error(record.detail);
  return record;
}

/** One tab. Its answers are always those of the inputs that it shows. */
class Panel {
  constructor(id) {
    const parts = ["[role=alert]", "[role=status]", ".results", ".cancel"];
    [this.alert, this.status, this.results, this.cancel] = parts.map((part) => byId(id).querySelector(part));
    this.adding = Promise.resolve();
    this.cancel.onclick = () => this.clear();
    byId(id).addEventListener("input", () => this.clear());
  }

  /** Drop the answers, and any that are on their way. */
  clear() {
    this.request?.abort();
    this.cancel.hidden = true;
    this.alert.textContent = this.status.textContent = "";
    this.results.replaceChildren();
  }

  async ask(route, fields, show) {
    await this.adding;
    this.clear();
    const { signal } = (this.request = new AbortController());
    this.status.textContent = "Waiting for the model…";
    this.cancel.hidden = false;
    const outcome = await post(route, fields(), signal).catch((error) => error);
    if (signal.aborted) return;
    this.clear();
    if (outcome instanceof Error) this.alert.textContent = outcome.message;
    else this.results.append(...show(outcome));
  }
}

/** A list of images, which the server checks as they are added. Each keeps its number. */
class Images {
  items = [];

  constructor(panel, element, field, numbered = false) {
    Object.assign(this, { panel, element, field, numbered });
    const input = element.querySelector("input[type=file]");
    input.onchange = () => {
      this.add([...input.files]);
      input.value = "";
    };
    element.ondragover = element.ondragleave = element.ondrop = (event) => {
      event.preventDefault();
      element.classList.toggle("over", event.type === "dragover");
      if (event.type === "drop") this.add([...event.dataTransfer.files]);
    };
  }

  add(files) {
    const { panel } = this;
    panel.clear();
    panel.adding = panel.adding.then(async () => {
      for (const file of files) {
        panel.status.textContent = `Reading ${file.name}…`;
        try {
          const { thumbnail } = await post("thumbnail", [["field", this.field()], ["image", file]]);
          this.show(file, thumbnail);
        } catch (error) {
          panel.alert.append(`${error.message} It was not added.\n`);
        }
      }
      panel.status.textContent = "";
    });
  }

  show(file, thumbnail) {
    let number = 0;
    while (this.items.some((item) => item.number === number)) number += 1;
    const remove = make("button", { ariaLabel: `Remove ${file.name}` }, "×");
    const image = make("img", { src: thumbnail, alt: file.name, title: file.name });
    const entry = make("li", {}, image, this.numbered ? `{image_${number}}` : "", remove);
    remove.onclick = () => {
      this.items = this.items.filter((item) => item.number !== number);
      entry.remove();
      this.panel.clear();
    };
    this.items.push({ file, thumbnail, number });
    this.element.querySelector("ul").append(entry);
  }
}

const percent = (share) => `${Math.round(100 * share)}%`;

function bars(rows) {
  const row = ([name, share]) => {
    const bar = make("progress", { value: share, ariaHidden: "true" });
    return make("tr", {}, make("th", { scope: "row" }, name), make("td", {}, bar), make("td", {}, percent(share)));
  };
  return make("table", {}, ...rows.map(row));
}

// Labelled examples.

const examples = new Panel("examples");
const queries = new Images(examples, byId("queries"), () => "Queries");
const labels = [];

function addLabel() {
  const field = `Label ${labels.length + 1}`;
  const name = make("input", { ariaLabel: field, placeholder: field });
  const files = make("input", { type: "file", multiple: true, ariaLabel: `Add images to ${field.toLowerCase()}` });
  const picker = make("label", { className: "file" }, "Add images", files);
  const element = make("div", { className: "images" }, name, make("ul"), picker);
  byId("labels").append(element);
  labels.push({ name, images: new Images(examples, element, () => field) });
  return labels.at(-1);
}

/** Each folder that holds files becomes a label, or adds to the label of its name. */
function addFolders(files) {
  for (const file of files.sort((a, b) => a.webkitRelativePath.localeCompare(b.webkitRelativePath))) {
    const parts = file.webkitRelativePath.split("/");
    if (parts.slice(1).some((part) => /^(\.|__MACOSX$|Thumbs\.db$|desktop\.ini$)/.test(part))) continue;
    const inner = parts.slice(1, -1).join("/");
    if (!inner && files.some((other) => other.webkitRelativePath.split("/").length > 2)) {
      examples.adding = examples.adding.then(() => {
        examples.alert.append(`Class folders: ${file.name} is in no class's folder. It was not added.\n`);
      });
      continue;
    }
    const text = (inner || parts[0]).normalize();
    const blank = ({ name, images }) => !name.value && !images.items.length;
    const label = labels.find(({ name }) => name.value === text) ?? labels.find(blank) ?? addLabel();
    label.name.value = text;
    label.images.add([file]);
  }
}

function keyEntry(thumbnail, name, ...lines) {
  const caption = make("figcaption", {}, ...lines.map((line) => make("div", {}, line)));
  return make("figure", {}, make("img", { src: thumbnail, alt: name, title: name }), caption);
}

function answerCard(answer, { file, thumbnail }) {
  const facts = `${file.name}\nConfidence ${percent(answer.confidence)}, familiarity ${answer.familiarity.toFixed(2)}`;
  const unlike = answer.familiar ? "" : "Perhaps none of these: it is unlike every example.";
  const heading = make("div", {}, make("h3", {}, answer.label), make("p", { className: "muted" }, facts), unlike);
  const key = answer.key.map(({ thumbnail, name, label, word }, number) =>
    keyEntry(thumbnail, name, `image ${number}`, make("b", {}, label), word === label ? "" : `called “${word}”`),
  );
  const details = make(
    "details",
    {},
    make("summary", {}, "The model's own vote, and its prompt"),
    answer.vote.length ? bars(answer.vote) : make("p", {}, "The model's reply named no label."),
    make("div", { className: "key" }, ...key, keyEntry(thumbnail, file.name, `image ${key.length}`, "the query")),
    make("pre", {}, answer.prompt),
  );
  const top = make("div", { className: "row" }, make("img", { src: thumbnail, alt: file.name }), heading);
  return make("article", {}, top, bars(answer.bars), details);
}

function classify() {
  const fields = () => [
    ...labels.map(({ name }) => ["label", name.value]),
    ...labels.flatMap(({ images }, row) => images.items.map(({ file }) => [`examples-${row}`, file])),
    ...queries.items.map(({ file }) => ["queries", file]),
  ];
  examples.ask("classify", fields, ({ answers, chosen }) => [
    ...answers.map((answer, row) => answerCard(answer, queries.items[row])),
    make("p", { className: "muted" }, chosen),
  ]);
}

/** Every label that has images takes another's name, so an answer that follows them must change. */
async function shuffle() {
  await examples.adding;
  const used = labels.filter(({ name, images }) => name.value.trim() && images.items.length);
  const names = [...new Set(used.map(({ name }) => name.value.trim()))];
  if (names.length < 2) {
    examples.clear();
    examples.alert.textContent = "Examples: shuffling needs two labels here, each with an image.";
    return;
  }
  for (const { name } of used) name.value = names[(names.indexOf(name.value.trim()) + 1) % names.length];
  classify();
}

addLabel();
addLabel();
byId("add-label").onclick = () => addLabel().name.focus();
byId("classify").onclick = classify;
byId("shuffle").onclick = shuffle;
byId("folder").onchange = ({ target }) => {
  addFolders([...target.files]);
  target.value = "";
};

// The free prompt.

const free = new Panel("free");
const images = new Images(free, byId("images"), () => "Images", true);

byId("answer").onclick = () => {
  const fields = () => [
    ...["text", "candidates"].map((id) => [id, byId(id).value]),
    ...images.items.map(({ file, number }) => [`image-${number}`, file]),
  ];
  free.ask("answer", fields, (reply) => {
    const ending = reply.cut ? " [cut at its limit of tokens]" : "";
    const heading = make("h3", {}, reply.answer + ending || "(an empty reply)");
    return [make("article", {}, heading, bars(reply.bars), make("h2", {}, "The exact prompt"), make("pre", {}, reply.prompt))];
  });
};

const tabs = [...document.querySelectorAll("[role=tab]")];
for (const chosen of tabs) {
  chosen.onclick = () => {
    for (const tab of tabs) {
      tab.ariaSelected = String(tab === chosen);
      byId(tab.getAttribute("aria-controls")).hidden = tab !== chosen;
    }
  };
}

fetch("health").then(async (reply) => {
  const server = await reply.json();
  byId("key-field").hidden = !server.needs_key;
  byId("served").hidden = !server.examples;
  byId("served").textContent = `Leave these empty to use the server's ${server.examples} examples of ${server.labels} labels.`;
});
