// The list of past chats, and renaming, exporting and deleting them.

import { openChat } from "./chat.js";
import { listedChats } from "./chats.js";
import { byId, fromTemplate, setChildren, showDialog } from "./dom.js";
import { listen } from "./events.js";
import { exportBackup, exportForTraining } from "./files.js";

const rows = new WeakMap(); // by their chat

export function setUpSidebar() {
  listen("records", update);
  update();
}

function update() {
  const chats = listedChats();
  setChildren(byId("chat-list"), chats.map(rowFor));
  byId("export-all").hidden = chats.length === 0;
  byId("export-training").hidden = chats.length === 0;
}

function rowFor(chat) {
  if (!rows.has(chat)) rows.set(chat, fromTemplate("chat-row-template"));
  const row = rows.get(chat);
  const link = row.querySelector("a");
  link.href = `#${chat.id}`;
  link.textContent = chat.info.title;
  link.ariaCurrent = chat === openChat ? "page" : null;
  row.querySelector("button").onclick = () => manage(chat);
  return row;
}

async function manage(chat) {
  byId("chat-title").value = chat.info.title;
  const closing = showDialog(byId("chat-dialog"));
  byId("chat-title").select();
  const action = await closing;
  if (!chat.info) return; // another tab has deleted it

  const title = byId("chat-title").value.trim();
  if (action === "rename" && title) chat.change({ title });
  if (action === "export") await exportBackup([chat], chat.info.title);
  if (action === "train") await exportForTraining([chat], chat.info.title);
  if (action === "delete") await deleteIfConfirmed(chat);
}

async function deleteIfConfirmed(chat) {
  byId("delete-title").textContent = chat.info.title;
  if ((await showDialog(byId("delete-dialog"))) !== "delete") return;
  await chat.delete();
  byId("new-chat").focus();
}
