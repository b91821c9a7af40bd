// The page's start. Its modules, from the data upwards:
//
//   The server   api.js calls it, and models.js knows what it has.
//   Chats        chats.js and slot.js hold them, store.js keeps them, and migration.js reads the older format.
//                transcript.js turns one into messages, and backup.js into a file and back. memory.js keeps the
//                settings and drafts.
//   Replies      writing.js receives their frames, and pace.js says when each is shown. tokens.js turns frames into
//                tokens, draw.js draws those, and selection.js selects them. card.js and wording.js put it together.
//   The tabs     chat.js with turn.js, composer.js and welcome.js, and infill.js.
//   Around them  sidebar.js with files.js, settings.js with checks.js, and panels.js.
//
// The modules that hold state announce its changes through events.js, and those that draw it listen.

import { openNewChat, setUpChat } from "./chat.js";
import { setUpComposer, stopChat } from "./composer.js";
import { byId, focusMessageBox } from "./dom.js";
import { setUpFiles } from "./files.js";
import { setUpInfill, stopInfill } from "./infill.js";
import { tabMemory } from "./memory.js";
import { migrate } from "./migration.js";
import { closeCoveringPanel, openTab, setUpPanels, showTab } from "./panels.js";
import { infillModel, setUpSettings } from "./settings.js";
import { setUpSidebar } from "./sidebar.js";
import { setUpWelcome } from "./welcome.js";

function goToChat() {
  showTab("chat");
  focusMessageBox();
}

function onNewChat() {
  openNewChat();
  goToChat();
}

function onChatListClick(event) {
  if (event.target.closest("a")) goToChat();
}

function onEscape(event) {
  if (event.key !== "Escape" || event.target.closest("dialog")) return;
  if (closeCoveringPanel()) return;
  if (openTab() === "chat") {
    stopChat();
  } else {
    stopInfill();
  }
}

const migratedChat = await migrate();
setUpPanels();
setUpSettings();
await setUpChat(migratedChat); // its listeners come first, since the others ask it which replies are being written
setUpComposer();
setUpWelcome();
setUpSidebar();
setUpFiles();
setUpInfill();

byId("new-chat").onclick = onNewChat;
byId("chat-list").onclick = onChatListClick;
document.addEventListener("keydown", onEscape);

document.body.classList.remove("loading");
if (tabMemory.get("tab") === "infill" && infillModel()) {
  showTab("infill");
} else {
  goToChat();
}
