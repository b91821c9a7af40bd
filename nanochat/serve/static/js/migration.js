// Release bf1b882 kept a single chat and the settings in one item of localStorage:
//
//   {settings: {the id of a field: its value}, turns: [{question, replies}]}
//
// Its replies have the fields that they have in chats.js.

import { chatWithId, titleFrom } from "./chats.js";
import { lastingMemory } from "./memory.js";

const OLD_ITEM = "nanochat-diffusion";

// Returns the chat that it made, if any. The old item is removed only once the chat is stored.
export async function migrate() {
  const text = localStorage.getItem(OLD_ITEM);
  if (text === null) return null;
  const { settings, turns } = JSON.parse(text);

  // All ids follow from the contents, so two tabs that start together, or a second try, make the same one chat.
  const chat = chatWithId(`old-${checksum(JSON.stringify(turns))}`);
  const isStored = turns.length === 0 || (await chat.put(recordsOf(chat, turns)));
  if (isStored) localStorage.removeItem(OLD_ITEM);
  for (const [id, value] of Object.entries(settings)) {
    if (lastingMemory.get(id) === null) lastingMemory.set(id, value);
  }
  return turns.length > 0 ? chat : null;
}

function recordsOf(chat, turns) {
  const created = Date.now();
  const records = [{ kind: "chat", id: chat.id, title: titleFrom(turns[0].question), updated: created }];
  let previous = null;
  for (const [index, turn] of turns.entries()) {
    const question = {
      kind: "question",
      id: `${chat.id}-${index}`,
      slot: chat.slotAfter(previous).key,
      created,
      text: turn.question,
      columns: turn.replies.length,
    };
    records.push(question);
    for (const [column, slot] of chat.replySlots(question).entries()) {
      const reply = turn.replies[column];
      const wasLeft = !reply.frames.at(-1)?.finish && !reply.error; // the page was closed while it came in
      const stopped = reply.stopped || wasLeft;
      records.push({ ...reply, kind: "reply", id: `${question.id}-${column}`, slot: slot.key, created, stopped });
    }
    previous = question;
  }
  return records;
}

function checksum(text) {
  let sum = 0;
  for (const character of text) {
    sum = (31 * sum + character.codePointAt(0)) % 2 ** 47;
  }
  return sum.toString(36);
}
