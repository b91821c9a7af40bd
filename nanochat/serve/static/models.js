// What the server has. It is asked once, and every module that imports this one waits for the answer.
//
// A model is {name, recipe, chat, context, controls, modes, fills, defaults, examples}: see `_describe` in page_api.py.

import { describeServer } from "./api.js";
import { showNotice } from "./dom.js";

async function connect() {
  try {
    return await describeServer();
  } catch (error) {
    showNotice(`The server did not answer (${error.message}). Start it, and reload this page.`);
    throw error;
  }
}

export const server = await connect();

// Undefined if there is none, as for a stored reply whose model is not being served.
export function modelNamed(name) {
  return server.models.find((model) => model.name === name);
}

export function hasControl(model, control) {
  return model.controls.includes(control);
}
