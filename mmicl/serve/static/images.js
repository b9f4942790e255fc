// A list of images, which the server checks as they are added.

import { make, number, picture } from "./elements.js";
import { post } from "./server.js";

const megabytes = (bytes) => number(Math.ceil(bytes / 2 ** 20));

/** Whether these files would keep a panel within the server's limits. If not, it says why. */
export function hasRoom(panel, kind, field, files) {
  const held = (lists) => lists.flatMap((list) => [...list.waiting, ...list.items.map(({ file }) => file)]);
  const count = files.length + held(panel.lists.filter((list) => list.kind === kind)).length;
  const bytes = [...files, ...held(panel.lists)].reduce((sum, { size }) => sum + size, 0);
  let excess = "";
  if (bytes > panel.most.bytes) excess = `${megabytes(bytes)} MB, and the limit is ${megabytes(panel.most.bytes)}`;
  if (count > panel.most[kind]) excess = `${number(count)} ${kind}, and the limit is ${number(panel.most[kind])}`;
  if (excess) panel.notice(`${field}: that would make ${excess}. Nothing was added.`);
  return !excess;
}

export class Images {
  /** Each has its `file`, its `thumbnail`, and a `number` that it keeps. */
  items = [];
  waiting = [];
  #list = make("ul");

  /** `kind` names the limit that it counts against. `beside` gives what stands beside an item's image. */
  constructor(panel, element, { field, kind, noun = kind, beside = () => "" }) {
    Object.assign(this, { panel, field, kind, beside });
    panel.lists.push(this);
    this.input = make("input", { type: "file", multiple: true });
    this.removeAll = make("button", { hidden: true }, `Remove all ${noun}`);
    element.append(this.#list, make("label", { className: "file" }, `Add ${noun}`, this.input), this.removeAll);
    this.removeAll.onclick = () => this.#remove(this.items);
    this.input.onchange = () => {
      this.#offer([...this.input.files]);
      this.input.value = "";
    };
    element.ondragover = element.ondragleave = element.ondrop = (event) => {
      event.preventDefault();
      element.classList.toggle("over", event.type === "dragover");
      if (event.type === "drop") this.#offer([...event.dataTransfer.files]);
    };
  }

  fields(name) {
    return this.items.map(({ file }) => [name, file]);
  }

  /** For files that `hasRoom` has let through. */
  add(file) {
    this.waiting.push(file);
    this.panel.read(`Reading ${file.name}…`, async (signal) => {
      try {
        const { thumbnail } = await post("thumbnail", [["field", this.field], ["image", file]], signal);
        this.#show(file, thumbnail);
      } catch (error) {
        if (!signal.aborted) this.panel.notice(`${error.message} It was not added.`);
      }
      this.waiting.shift();
    });
  }

  #offer(files) {
    this.panel.clear();
    if (hasRoom(this.panel, this.kind, this.field, files)) files.forEach((file) => this.add(file));
  }

  #show(file, thumbnail) {
    const taken = new Set(this.items.map((item) => item.number));
    const item = { file, thumbnail, number: 0 };
    while (taken.has(item.number)) item.number += 1;
    const remove = make("button", { ariaLabel: `Remove ${file.name}`, onclick: () => this.#remove([item]) }, "×");
    item.entry = make("li", {}, picture(thumbnail, file.name), this.beside(item), remove);
    this.items.push(item);
    this.#list.append(item.entry);
    this.removeAll.hidden = this.items.length < 2;
  }

  #remove(items) {
    for (const { entry } of items) entry.remove();
    this.items = this.items.filter((item) => !items.includes(item));
    this.removeAll.hidden = this.items.length < 2;
    this.panel.clear();
  }
}
