// One tab: its messages, its request and its answers.

import { byId, make } from "./elements.js";
import { post, server } from "./server.js";

/** Its answers are always those of the inputs that it shows. */
export class Panel {
  /** The lists of images in it. */
  lists = [];
  error = make("p");
  notices = make("p");
  dismiss = make("button", { hidden: true }, "Dismiss");
  cancel = make("button", { hidden: true }, "Cancel");
  status = make("p", { role: "status", className: "muted" });
  #reading = { done: Promise.resolve(), controller: new AbortController(), text: "" };
  #request = null;

  /** `most` has the limits in which it differs from the others. */
  constructor(id, most = {}) {
    this.most = { ...server.most, ...most };
    const actions = byId(id).querySelector(".actions");
    this.results = byId(id).querySelector(".results");
    actions.prepend(make("div", { role: "alert" }, this.error, this.notices));
    actions.querySelector(".row").append(this.cancel, this.dismiss, this.status);
    byId(id).addEventListener("input", () => this.clear());
    this.cancel.onclick = () => {
      this.#reading.controller.abort();
      this.#reading.controller = new AbortController();
      this.clear();
    };
    this.dismiss.onclick = () => {
      this.notices.textContent = "";
      this.dismiss.hidden = true;
    };
  }

  /** Drop the answers, and any that are on their way. */
  clear() {
    this.#request?.abort();
    this.#request = null;
    this.error.textContent = "";
    this.results.replaceChildren();
    this.#showStatus();
  }

  fail(message) {
    this.clear();
    this.error.textContent = message;
  }

  /** Say that a file was not added. It stays until it is dismissed. */
  notice(message) {
    this.notices.prepend(`${message}\n`);
    this.dismiss.hidden = false;
  }

  /** Run `read` after the reading that is under way. It gets the signal of Cancel. */
  read(text, read) {
    const { signal } = this.#reading.controller;
    this.#reading.done = this.#reading.done.then(async () => {
      this.#reading.text = text;
      this.#showStatus();
      await read(signal);
      this.#reading.text = "";
      this.#showStatus();
    });
  }

  /** Once every file is read, post `fields()`, and show the elements that `show` makes of the reply. */
  async ask(route, fields, show) {
    this.clear();
    const { signal } = (this.#request = new AbortController());
    this.#showStatus();
    await this.#reading.done;
    const outcome = await post(route, fields(), signal).catch((error) => error);
    if (signal.aborted) return;
    if (outcome instanceof Error) return this.fail(outcome.message);
    this.clear();
    this.results.append(...show(outcome));
    this.results.firstChild.scrollIntoView({ block: "nearest" });
  }

  #showStatus() {
    this.status.textContent = this.#reading.text || (this.#request ? "Waiting for the model…" : "");
    this.cancel.hidden = !this.status.textContent;
  }
}
