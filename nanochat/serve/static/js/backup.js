// Whole chats as a file, and back. The file is JSON: {format, version, records}, with the records of chats.js.

import { addRecords, Chat, listedChats } from "./chats.js";
import { tokensAt } from "./tokens.js";

const FORMAT = "nanochat-diffusion chats";
const VERSION = 1; // raise it when an older page would misread the records

// The types of the fields that the page cannot do without.
const ANY_RECORD = { id: "string", chatId: "string" };
const FIELDS_OF_KIND = new Map([
  ["chat", { title: "string", updated: "number" }],
  ["question", { slot: "string", created: "number", text: "string", columns: "number" }],
  ["choice", { chosen: "string" }],
  ["reply", { slot: "string", created: "number", model: "string" }],
]);
const FRAME_FIELDS = { size: "number", written: "number", passes: "number", seconds: "number" };

const NOT_A_BACKUP = "That file is not a whole backup of chats. Choose a .json file that Export all made.";
const DAMAGED = "That backup is damaged. Export it again, or choose another.";
const TOO_NEW = "That backup is from a newer release. Upgrade nanochat-diffusion to read it.";
const NO_ROOM = "The browser has no room for that backup. Delete some chats first.";

// Its message says why, and is fit to be shown.
export class ImportFailure extends Error {}

// The chats must be loaded. It has what the browser had no room to store too.
export function backupOf(chats) {
  return JSON.stringify({ format: FORMAT, version: VERSION, records: chats.flatMap(recordsOf) });
}

// Adds all that the browser lacks, or else nothing. Returns how many chats were {added, extended, unchanged}.
export async function restore(file) {
  const records = await readRecords(file);
  const chats = listedChats();
  await Promise.all(chats.map((chat) => chat.load()));
  const known = new Map(chats.flatMap(recordsOf).map((record) => [record.id, record]));
  if (records.some((record) => clashes(record, known.get(record.id)))) throw new ImportFailure(DAMAGED);

  const news = records.filter((record) => isNews(record, known.get(record.id)));
  const changedIds = new Set(news.map((record) => record.chatId));
  const recordsByChat = Map.groupBy([...known.values(), ...news], (record) => record.chatId);
  if (![...changedIds].every((id) => holdsTogether(id, recordsByChat.get(id)))) throw new ImportFailure(DAMAGED);
  if (!(await addRecords(news))) throw new ImportFailure(NO_ROOM);

  const added = news.filter((record) => record.kind === "chat").length;
  const inFile = new Set(records.map((record) => record.chatId)).size;
  return { added, extended: changedIds.size - added, unchanged: inFile - changedIds.size };
}

function recordsOf(chat) {
  return [...chat.records.values()];
}

async function readRecords(file) {
  const backup = await new Response(file).json().catch(() => null);
  if (backup?.format !== FORMAT) throw new ImportFailure(NOT_A_BACKUP);
  if (backup.version > VERSION) throw new ImportFailure(TOO_NEW);
  const { version, records } = backup;
  if (version !== VERSION || !Array.isArray(records) || !records.every(isRecord)) throw new ImportFailure(DAMAGED);
  const ids = new Set(records.map((record) => record.id));
  if (ids.size < records.length) throw new ImportFailure(DAMAGED);
  return records;
}

// What is here stays as it is, except for a reply that was still being written when an earlier backup was made.
function isNews(record, known) {
  return !known || (record.kind === "reply" && record.frames.length > known.frames.length);
}

// Whether the id is that of something else here.
function clashes(record, known) {
  return Boolean(known) && ["chatId", "kind", "slot"].some((field) => record[field] !== known[field]);
}

// Checking. A record that the page cannot draw would break its chat at every later visit.

function hasFields(object, types) {
  return Object.entries(types).every(([name, type]) => typeof object?.[name] === type);
}

function isRecord(record) {
  const fields = FIELDS_OF_KIND.get(record?.kind);
  if (!fields || !hasFields(record, { ...ANY_RECORD, ...fields })) return false;
  if (record.kind === "chat") return record.id === record.chatId;
  if (record.kind === "question") return record.columns === 1 || record.columns === 2;
  if (record.kind === "reply") return areFrames(record.frames);
  return true;
}

// They are if they can be played, and leave a token at every position.
function areFrames(frames) {
  try {
    const tokens = tokensAt(frames, frames.length - 1);
    const isFilled = !tokens.includes(undefined) && tokens.every((token) => Array.isArray(token.bytes));
    return isFilled && frames.every((frame) => hasFields(frame, FRAME_FIELDS));
  } catch {
    return false;
  }
}

// Whether these records make a chat: it has its info, and each record has those that it refers to.
function holdsTogether(chatId, records) {
  const chat = new Chat(chatId); // on trial, and so neither listed nor stored
  records.forEach((record) => chat.remember(record));
  return chat.info?.kind === "chat" && records.every((record) => fitsInto(chat, record));
}

function fitsInto(chat, record) {
  if (record.kind === "question") return chat.replySlots(record).every((slot) => slot.current?.kind === "reply");
  if (record.kind !== "choice") return true;
  // A version may have been removed. One from another slot could lead the chat round in a circle.
  const versions = [record.chosen, record.previous].map((id) => chat.records.get(id));
  return versions.every((version) => !version || version.slot === record.id);
}
