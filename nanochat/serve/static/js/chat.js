// The chat that is open: its turns, its system prompt, and its place in the address, which a reload or Back returns to.

import { chatWithId, newChat } from "./chats.js";
import { byId, setChildren } from "./dom.js";
import { announce, listen } from "./events.js";
import { lastingMemory } from "./memory.js";
import { modelNamed } from "./models.js";
import { chatModels, chooseChatModels } from "./settings.js";
import { Slot } from "./slot.js";
import { ask, Turn } from "./turn.js";
import { count } from "./wording.js";

const NEAR_THE_END_PX = 40;
const ABOVE_REPLIES_PX = 8;
const RECENT_TURNS = 20; // of a long chat, only these are drawn until the reader asks for the rest

export let openChat = newChat();
let turns = new Map(); // by the key of their slot, in order
let foldedTurns = 0; // how many of the oldest are not drawn
let followsTheEnd = true; // until the reader scrolls up

export async function setUpChat(migratedChat) {
  byId("system").oninput = onSystemChange;
  byId("unfold").onclick = unfold;
  byId("scroller").addEventListener("scroll", followUnlessScrolledUp());
  new ResizeObserver(scrollIfFollowing).observe(byId("conversation"));
  window.addEventListener("hashchange", openFromAddress);
  listen("records", update);
  listen("server", update);
  listen("settings", showMissingModels);
  listen("progress", updateBusyTurns);

  if (migratedChat && !location.hash) history.replaceState(null, "", `#${migratedChat.id}`);
  await openFromAddress();
}

export function openNewChat() {
  if (!openChat.info) return;
  history.pushState(null, "", location.pathname);
  show(newChat());
}

async function openFromAddress() {
  const id = location.hash.slice(1);
  const chat = id ? chatWithId(id) : newChat();
  await chat.load();
  if (location.hash.slice(1) === id) show(chat); // unless yet another was chosen meanwhile
}

function show(chat) {
  openChat = chat;
  turns = new Map();
  goToTheEnd();
  history.replaceState(null, "", chat.info ? `#${chat.id}` : location.pathname);
  byId("system").value = systemPrompt();
  chooseChatModels(chat.modelNames);
  announce("records");
  byId("scroller").scrollTop = 0;
  scrollIfFollowing();
}

// It takes effect with the next update.
function goToTheEnd() {
  foldedTurns = Infinity; // as many as may be
  followsTheEnd = true;
}

// The writers of the replies that are on the page.
export function chatWriters() {
  return [...turns.values()].flatMap((turn) => turn.writers);
}

// Returns the server's reason, if it refuses.
export function send(text) {
  const chat = openChat;
  if (!chat.info) {
    history.replaceState(null, "", `#${chat.id}`);
    chat.change({ system: systemPrompt() });
  }
  goToTheEnd();
  return ask(chat, chat.slotAfter(chat.questions.at(-1)), text);
}

function update() {
  const questions = openChat.questions;
  // This only ever lowers it, so that no turn vanishes under a reader who steps to a longer branch.
  foldedTurns = Math.min(foldedTurns, Math.max(0, questions.length - RECENT_TURNS));
  byId("unfold").hidden = foldedTurns === 0;
  byId("unfold").textContent = `Show ${count(foldedTurns, "earlier turn")}`;

  const keys = questions.slice(foldedTurns).map((question) => question.slot);
  turns = new Map(keys.map((key) => [key, turns.get(key) ?? new Turn(openChat, new Slot(openChat, key))]));
  setChildren(byId("turns"), [...turns.values()].map((turn) => turn.element));
  turns.forEach((turn) => turn.update());

  const title = openChat.info?.title;
  document.title = title ? `${title} · nanochat-diffusion` : "nanochat-diffusion";
  if (document.activeElement !== byId("system")) byId("system").value = systemPrompt();
  byId("system-line").hidden = !systemPrompt();
  byId("system-line").textContent = `System prompt: ${systemPrompt()}`;
  showMissingModels();
}

// The reader stays at the turn that was the first.
function unfold() {
  const [firstShown] = turns.values();
  foldedTurns = 0;
  followsTheEnd = false;
  update();
  firstShown.element.focus({ preventScroll: true });
  firstShown.element.scrollIntoView({ block: "center" });
}

function updateBusyTurns() {
  for (const turn of turns.values()) {
    if (turn.writers.length > 0) turn.update();
  }
}

// A chat goes on with its own models, as far as the server has them.

function showMissingModels() {
  const missingModels = openChat.modelNames.filter((name) => !modelNamed(name));
  const chosen = chatModels().map((model) => model.name);
  byId("missing-models").hidden = missingModels.length === 0;
  byId("missing-models").textContent =
    `This chat was with ${missingModels.join(" and ")}, which the server does not have now. ` +
    `Your next message goes to ${chosen.join(" and ")}.`;
}

// The system prompt belongs to its chat. One that is set in an empty chat is also that of later new chats.

function systemPrompt() {
  return (openChat.info ? openChat.info.system : lastingMemory.get("system")) ?? "";
}

function onSystemChange() {
  const system = byId("system").value.trim();
  if (openChat.info) {
    openChat.change({ system });
  } else {
    lastingMemory.set("system", system);
    update();
  }
}

// Scrolling

function followUnlessScrolledUp() {
  const scroller = byId("scroller");
  let lastTop = 0;
  return () => {
    const isNearTheEnd = scroller.scrollHeight - scroller.scrollTop - scroller.clientHeight < NEAR_THE_END_PX;
    if (isNearTheEnd || scroller.scrollTop < lastTop) followsTheEnd = isNearTheEnd;
    lastTop = scroller.scrollTop;
  };
}

function scrollIfFollowing() {
  if (!followsTheEnd) return;
  const scroller = byId("scroller");
  const lastTurn = [...turns.values()].at(-1);
  if (!lastTurn) {
    scroller.scrollTop = 0; // the welcome
  } else if (lastTurn.isStacked) {
    // No further than the first reply's top, and never back up from where the reader has scrolled to.
    const distance = lastTurn.part(".replies").getBoundingClientRect().top - scroller.getBoundingClientRect().top;
    scroller.scrollTop += Math.max(0, distance - ABOVE_REPLIES_PX);
  } else {
    scroller.scrollTop = scroller.scrollHeight;
  }
}
