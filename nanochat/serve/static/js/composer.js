// The box to type in, with its draft, its commands, and Send and Stop.

import { chatWriters, openChat, openNewChat, send } from "./chat.js";
import { byId, focusMessageBox, isPlainEnter, onSingleClick } from "./dom.js";
import { listen } from "./events.js";
import { tabMemory } from "./memory.js";
import { requireValidSettings, setNumber } from "./settings.js";

const COMMAND = /^\/(clear|help|(temperature|topk)(\s+\S+)?)$/; // anything longer is a message
const COMMAND_FIELDS = { "/temperature": "temperature", "/topk": "top_k" };
const HELP =
  "Enter sends, Shift+Enter adds a line, Esc stops. In a reply, the arrow keys and Shift select words, and Enter " +
  "rewrites them. Commands: /temperature N, /topk N, /clear, /help.";

const box = byId("message");
let chatOfBox = null;
let draftNameOfBox = null;
let isQueued = false; // whether the box is to be sent when the last reply is done

export function setUpComposer() {
  box.oninput = () => setDraft(openChat, box.value);
  box.onkeydown = onKey;
  onSingleClick(byId("send"), submit);
  onSingleClick(byId("stop"), stopChat);
  listen("records", update);
  update();
}

export function stopChat() {
  if (isQueued) unqueue();
  chatWriters().forEach((writer) => writer.stop());
}

// Sends a text that did not come from the box, whose draft stays.
export async function sendText(text) {
  if (!requireValidSettings()) return;
  const chat = openChat;
  showNotice("");
  focusMessageBox();
  const refusal = await send(text);
  if (!refusal) return;
  addToDraft(chat, text);
  showNotice(refusal, { isError: true });
}

function update() {
  if (chatOfBox !== openChat) {
    chatOfBox = openChat;
    box.value = draftOf(openChat);
    unqueue();
  } else if (draftNameOfBox !== draftName(openChat)) {
    // The chat has got its first question, or has been deleted. What is in the box goes with it.
    tabMemory.set(draftNameOfBox, "");
    addToDraft(openChat, box.value);
  }
  draftNameOfBox = draftName(openChat);

  const isBusy = chatWriters().length > 0;
  const stopHadFocus = document.activeElement === byId("stop");
  byId("send").hidden = isBusy;
  byId("stop").hidden = !isBusy;
  if (stopHadFocus && !isBusy) focusMessageBox();
  if (isQueued && !isBusy) {
    unqueue();
    queueMicrotask(submit); // once every listener has seen the reply's end
  }
}

function unqueue() {
  isQueued = false;
  showNotice("");
}

function showNotice(text, { isError = false } = {}) {
  byId("notice").textContent = text;
  byId("notice").classList.toggle("error", isError);
}

// Each chat has a draft of its own, and all empty chats share one.

function draftName(chat) {
  return `draft ${chat.info ? chat.id : "new"}`;
}

function draftOf(chat) {
  return tabMemory.get(draftName(chat)) ?? "";
}

function setDraft(chat, text) {
  tabMemory.set(draftName(chat), text);
  if (chat === openChat && box.value !== text) box.value = text;
}

function addToDraft(chat, text) {
  setDraft(chat, [text, draftOf(chat)].filter(Boolean).join("\n"));
}

function onKey(event) {
  if (!isPlainEnter(event)) return;
  event.preventDefault();
  submit();
}

// A command works at any time. Otherwise Enter skips a slowed replay, and a message waits for an unfinished reply.
function submit() {
  const text = box.value.trim();
  if (COMMAND.test(text)) {
    setDraft(openChat, "");
    runCommand(text);
    return;
  }
  chatWriters().forEach((writer) => writer.hurry());
  if (!text || !requireValidSettings()) return;
  if (chatWriters().length > 0) {
    isQueued = true;
    showNotice("This will be sent when the reply is done.");
    return;
  }
  setDraft(openChat, "");
  sendText(text);
}

function runCommand(text) {
  const [command, value] = text.split(/\s+/);
  if (command === "/clear") {
    openNewChat();
  } else if (command in COMMAND_FIELDS) {
    showNotice(setNumber(COMMAND_FIELDS[command], value));
  } else {
    showNotice(HELP);
  }
}
