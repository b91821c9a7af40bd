// Exporting and importing chats, and what the list of chats says about it.

import { backupOf, ImportFailure, restore } from "./backup.js";
import { listedChats } from "./chats.js";
import { byId, download } from "./dom.js";
import { trainingLines } from "./transcript.js";
import { count } from "./wording.js";

const picker = byId("backup-file");

export function setUpFiles() {
  byId("export-all").onclick = () => exportBackup(listedChats(), "chats");
  byId("export-training").onclick = () => exportForTraining(listedChats(), "chats");
  byId("import").onclick = () => picker.click();
  picker.onchange = importBackup;
}

export async function exportBackup(chats, name) {
  await Promise.all(chats.map((chat) => chat.load()));
  download(`${fileStem(name)}.json`, backupOf(chats));
  report(`Exported ${count(chats.length, "chat")}, which Import can restore.`);
}

export async function exportForTraining(chats, name) {
  await Promise.all(chats.map((chat) => chat.load()));
  const linesOfChats = chats.map(trainingLines);
  const lines = linesOfChats.flat();
  if (lines.length === 0) {
    report("Nothing was exported, since there is no finished reply of a chat model to learn from.", { isError: true });
    return;
  }
  download(`${fileStem(name)}.jsonl`, lines.join(""));

  const notes = [`Exported ${count(lines.length, "conversation")} for chat_sft --data.`];
  const leftOut = linesOfChats.filter((each) => each.length === 0).length;
  if (leftOut > 0) notes.push(`Left out ${count(leftOut, "chat")} with nothing to learn.`);
  if (new Set(lines).size === 1) notes.push("To validate on, it needs another conversation or --val-data.");
  report(notes.join(" "));
}

function fileStem(name) {
  return name.replace(/[^\p{L}\p{N}]+/gu, " ").trim().replaceAll(" ", "-") || "chat";
}

async function importBackup() {
  const [file] = picker.files;
  picker.value = ""; // or choosing the same file again would do nothing
  report("Importing…");
  try {
    report(describeImport(await restore(file)));
  } catch (error) {
    if (!(error instanceof ImportFailure)) throw error;
    report(`Nothing was imported. ${error.message}`, { isError: true });
  }
}

function describeImport({ added, extended, unchanged }) {
  const notes = [];
  if (added > 0) notes.push(`Imported ${count(added, "chat")}.`);
  if (extended > 0) notes.push(`Added what was missing to ${count(extended, "chat")}.`);
  if (unchanged > 0) notes.push(`${count(unchanged, "chat was", "chats were")} here already.`);
  return notes.join(" ") || "That backup has no chats.";
}

function report(text, { isError = false } = {}) {
  byId("file-notice").textContent = text;
  byId("file-notice").classList.toggle("error", isError);
}
