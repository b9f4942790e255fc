// Talking to the server.

import { byId } from "./elements.js";

const get = async (path) => (await fetch(path)).json();

/** What it was started with, and its limits. */
export const server = { ...(await get("health")), ...(await get("playground/setup")) };

export async function post(route, fields, signal) {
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
