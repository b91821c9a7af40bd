// The chat and the settings, as the browser keeps them between visits. Users have these stored, so the keys are fixed:
//
//   {settings: {the id of a field: its value}, turns: [{question, replies: [record]}]}
//
// A reply's record has:
//   model     the model's name
//   lead      the text that the reply continues, if it does
//   trail     the text that follows it, if it fills a gap
//   frames    what the server sent for each pass: see PageFrame in page_api.py
//   seed      that it was sampled with
//   dropped   how many of the oldest messages did not fit the model's context
//   error     why the last attempt failed
//   stopped   whether the user stopped it
//   cut       whether it reached the limit of tokens
//   ended     whether an end token follows it, which a rewrite must then show the model

import { showNotice } from "./dom.js";
import { readFields } from "./settings.js";

const STORAGE_ITEM = "nanochat-diffusion";
const stored = JSON.parse(localStorage.getItem(STORAGE_ITEM)) ?? {};

export const storedSettings = stored.settings ?? {};
export const turns = stored.turns ?? [];

// A reply that was still coming in when the page was left counts as stopped.
for (const record of turns.flatMap((turn) => turn.replies)) {
  const hasFinished = record.frames.at(-1)?.finish;
  if (!hasFinished && !record.error) record.stopped = true;
}

export function newRecord(model, lead) {
  return { model: model.name, lead, frames: [] };
}

export function saveHistory() {
  try {
    localStorage.setItem(STORAGE_ITEM, JSON.stringify({ settings: readFields(), turns }));
  } catch {
    showNotice("The browser has no room to keep this chat for a reload. Start a new one.");
  }
}
