// The page: its three tabs, and choosing among them.

import "./labelled.js";
import "./open.js";
import "./free.js";
import { byId } from "./elements.js";
import { server } from "./server.js";

const tabs = [...document.querySelectorAll("[role=tab]")];

function choose(chosen) {
  for (const tab of tabs) {
    tab.ariaSelected = String(tab === chosen);
    byId(tab.getAttribute("aria-controls")).hidden = tab !== chosen;
  }
}

for (const tab of tabs) tab.onclick = () => choose(tab);
if (server.has_way && !server.examples) choose(byId("open-tab"));
byId("key-field").hidden = !server.needs_key;
document.body.inert = false;
