// The tab of the free prompt.

import { bars, byId, make, muted, written } from "./elements.js";
import { Images } from "./images.js";
import { Panel } from "./panel.js";

const panel = new Panel("free");
const beside = ({ number }) => `{image_${number}}`;
const images = new Images(panel, byId("images"), { field: "Images", kind: "images", beside });

/** `best` has the candidates that won: several in a tie, and none if a reply named none. */
function choice(answer) {
  const { best } = answer;
  const heading = make("h3", {}, best.length > 1 ? `A tie: ${best.join(", ")}` : (best[0] ?? "No candidate was named"));
  if (answer.bars) return [heading, bars(answer.bars)];
  return [heading, muted("This model gives no probabilities for these, so it was asked to name one."), ...written(answer)];
}

byId("answer").onclick = () => {
  const fields = () => [
    ...["text", "candidates", "limit"].map((id) => [id, byId(id).value]),
    ...images.items.map(({ file, number }) => [`image-${number}`, file]),
  ];
  panel.ask("answer", fields, (answer) => {
    const body = answer.best ? choice(answer) : written(answer);
    return [make("article", {}, ...body, make("h2", {}, "The exact prompt"), make("pre", {}, answer.prompt))];
  });
};
