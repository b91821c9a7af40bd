// Talking to the server. page_api.py is the other end. Every error's message is fit to be shown.

import { byId, showDialog } from "./dom.js";
import { announce } from "./events.js";
import { tabMemory } from "./memory.js";

const REFUSALS = [400, 404, 413, 422];

// The server will not take the request as it is. After any other error, it is worth sending again.
export class Refusal extends Error {}

// Returns {models, defaults, modes, orders, refine, max_steps_a_mask}.
export async function describeServer() {
  const response = await call("api/models");
  return response.json();
}

// Returns HTML that is safe to show, or null if the text has no formatting.
export async function renderMarkdown(text) {
  const response = await call("api/markdown", { method: "POST", body: JSON.stringify({ text }) });
  return (await response.json()).html;
}

// Yields {seed, dropped}, and then a frame for each forward pass. If the connection breaks, the frames just end.
export async function* generate(request, signal) {
  const response = await call("api/generate", { method: "POST", body: JSON.stringify(request), signal });
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let unfinished = ""; // a chunk may end in the middle of an event
  while (true) {
    const chunk = await reader.read().catch(() => ({ done: true }));
    if (chunk.done) return;
    const events = (unfinished + chunk.value).split("\n\n");
    unfinished = events.pop();
    for (const event of events) {
      const data = JSON.parse(event.slice("data: ".length));
      if (data.error) throw new Error(data.detail);
      yield data;
    }
  }
}

// Asks for the API key until the server takes it.
async function call(path, options = {}) {
  let response = await reach(path, options);
  while (response.status === 401) {
    await askForKey();
    response = await reach(path, options);
  }
  if (response.ok) return response;

  if (response.status === 404) announce("outage"); // it has been started again, with other models
  const body = await response.json().catch(() => ({})); // a proxy's answer is no JSON
  const message = body.detail ?? `The server failed, with status ${response.status}.`;
  throw REFUSALS.includes(response.status) ? new Refusal(message) : new Error(message);
}

async function reach(path, options) {
  try {
    return await fetch(path, { ...options, headers: requestHeaders() });
  } catch {
    if (!options.signal?.aborted) announce("outage");
    throw new Error("The server did not answer.");
  }
}

function requestHeaders() {
  const headers = { "Content-Type": "application/json" };
  const key = tabMemory.get("key");
  if (key) {
    const utf8 = String.fromCharCode(...new TextEncoder().encode(key)); // a header takes one character for each byte
    headers.Authorization = `Bearer ${utf8}`;
  }
  return headers;
}

async function askForKey() {
  byId("wrong-key").hidden = !tabMemory.get("key");
  byId("key").select();
  await showDialog(byId("key-dialog"));
  tabMemory.set("key", byId("key").value.trim());
}
