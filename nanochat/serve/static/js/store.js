// The chats' records in the browser's database, which all its tabs share. chats.js says what the records are.
//
// A tab writes only the records that it has changed, and tells the other tabs. So none overwrites another's turns.

import { byId } from "./dom.js";

const NAME = "nanochat-diffusion";
const VERSION = 1;

const database = await openDatabase();
const otherTabs = new BroadcastChannel(NAME);
const unsaved = new Map(); // by id, the records to write. Those that there was no room for wait here.
let isClosed = false; // by the browser, when the site's data is cleared

database.onclose = () => (isClosed = true);
window.addEventListener("beforeunload", (event) => {
  if (unsaved.size > 0) event.preventDefault(); // the browser asks whether to leave
});

function openDatabase() {
  const request = indexedDB.open(NAME, VERSION);
  request.onupgradeneeded = () => {
    const records = request.result.createObjectStore("records", { keyPath: "id" });
    records.createIndex("kind", "kind");
    records.createIndex("chatId", "chatId");
  };
  return resultOf(request);
}

function resultOf(request) {
  return new Promise((resolve, reject) => {
    request.onsuccess = () => resolve(request.result);
    request.onerror = () => reject(request.error);
  });
}

// The records whose `field`, which is "kind" or "chatId", has this value.
export async function read(field, value) {
  if (isClosed) return [];
  return resultOf(database.transaction("records").objectStore("records").index(field).getAll(value));
}

// Returns whether the records are stored. If they are not, the page says so until they are.
// What is saved in one go, such as a question and its replies, is stored together or not at all.
export async function save(records) {
  records.forEach((record) => unsaved.set(record.id, record));
  await null; // the caller runs on, and may save more
  await writeUnsaved();
  return records.every((record) => !unsaved.has(record.id));
}

async function writeUnsaved() {
  const saved = [...unsaved.values()];
  unsaved.clear();
  const succeeded = await saveOrGiveUp(saved);
  if (!succeeded) saved.forEach((record) => unsaved.set(record.id, record));
  byId("store-full").hidden = unsaved.size === 0;
}

export async function remove(records) {
  writeUnsaved(); // first, or a record that is waiting would come back
  await transact((store) => records.forEach((record) => store.delete(record.id)));
  records.forEach((record) => unsaved.delete(record.id));
  otherTabs.postMessage({ saved: [], removed: records.map(({ id, chatId }) => ({ id, chatId })) });
  await writeUnsaved(); // there may be room now
}

// Stores all the records or none, and returns whether it did. Unlike those of `save`, they do not wait for room.
export async function saveOrGiveUp(records) {
  const succeeded = await transact((store) => records.forEach((record) => store.put(record)));
  if (succeeded && records.length > 0) otherTabs.postMessage({ saved: records, removed: [] });
  return succeeded;
}

// Makes all the changes or none, and returns whether it made them.
async function transact(change) {
  if (isClosed) return false;
  const transaction = database.transaction("records", "readwrite");
  change(transaction.objectStore("records"));
  transaction.commit(); // at once, since the page may be closing
  return new Promise((resolve) => {
    transaction.oncomplete = () => resolve(true);
    transaction.onabort = () => resolve(false);
  });
}

// The listener gets {saved, removed}.
export function onChangeInOtherTab(listener) {
  otherTabs.onmessage = (event) => listener(event.data);
}
