// The tab of open answers: each example has a text or JSON of its own.

import { besideQuery, byId, figure, make, muted, written } from "./elements.js";
import { Images } from "./images.js";
import { Panel } from "./panel.js";
import { server } from "./server.js";

const panel = new Panel("open", { examples: server.most.open_examples });
const queries = new Images(panel, byId("open-queries"), { field: "Queries", kind: "queries" });
const examples = new Images(panel, byId("open-examples"), { field: "Examples", kind: "examples", beside: answerBox });

function answerBox(item) {
  item.answer = make("textarea", { rows: 2, ariaLabel: `Answer for ${item.file.name}`, placeholder: "Its answer" });
  return item.answer;
}

function answerCard(answer, query) {
  const shown = answer.examples.map(({ thumbnail, name }) => figure(thumbnail, name, name));
  const details = make(
    "details",
    {},
    make("summary", {}, "The examples that it saw, and its prompt"),
    make("div", { className: "key" }, ...shown),
    answer.prompt ? make("pre", {}, answer.prompt) : muted("This way of answering needs no prompt."),
  );
  return make("article", {}, besideQuery(query, muted(query.file.name), ...written(answer)), details);
}

byId("open-served").hidden = !server.has_way;
byId("open-served").textContent = "Leave these empty to use the server's own examples and question.";
byId("answer-queries").onclick = () => {
  const fields = () => [
    ...examples.fields("examples"),
    ...examples.items.map(({ answer }) => ["answers", answer.value]),
    ...queries.fields("queries"),
    ["question", byId("question").value],
    ["limit", byId("open-limit").value],
  ];
  panel.ask("open", fields, ({ answers }) => answers.map((answer, row) => answerCard(answer, queries.items[row])));
};
