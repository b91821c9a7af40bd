// What the server has, and whether it is there. Every module that imports this one waits for the server's first answer.
//
// For the fields of a model, see `_describe` in page_api.py.

import { describeServer } from "./api.js";
import { byId } from "./dom.js";
import { announce, listen, sleep } from "./events.js";

const RETRY_MS = 1000;

export const server = await connect();
let isReconnecting = false;
listen("outage", reconnect);

// Asks until it is answered.
async function connect() {
  while (true) {
    const description = await describeServer().catch(() => null);
    byId("offline").hidden = description !== null;
    if (description) return description;
    await sleep(RETRY_MS);
  }
}

async function reconnect() {
  if (isReconnecting) return;
  isReconnecting = true;
  const description = await connect();
  isReconnecting = false;
  if (JSON.stringify(description) === JSON.stringify(server)) return;
  Object.assign(server, description);
  announce("server");
}

// Undefined if there is none, as for a stored reply whose model is not being served.
export function modelNamed(name) {
  return server.models.find((model) => model.name === name);
}

export function hasControl(model, control) {
  return model.controls.includes(control);
}
