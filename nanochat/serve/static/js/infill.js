// The infill tab: a gap between two texts. Each filling is a version of one card, and lasts until the page is left.

import { Card } from "./card.js";
import { byId, onSingleClick, setChildren } from "./dom.js";
import { listen } from "./events.js";
import { tabMemory } from "./memory.js";
import { infillModel, requireValidSettings, settingsFor } from "./settings.js";
import { Records, Slot } from "./slot.js";
import { write } from "./writing.js";

const STARTS_WITH_WORD = /^[\p{L}\p{N}]/u;

const slot = new Slot(new Records(), "fillings");
const card = new Card(slot, fillingJob);

export function setUpInfill() {
  byId("before").oninput = saveDraft;
  byId("after").oninput = saveDraft;
  onSingleClick(byId("fill"), fillGap);
  onSingleClick(byId("stop-fill"), stopInfill);
  listen("settings", showTexts);
  listen("records", update);
  listen("progress", update);
  showTexts();
}

export function stopInfill() {
  card.writer?.stop();
}

// The model's example, until the user has typed texts of their own.
function showTexts() {
  const [before, after] = tabMemory.get("infill") ?? infillModel()?.infill_example ?? ["", ""];
  byId("before").value = before;
  byId("after").value = after;
}

function saveDraft() {
  tabMemory.set("infill", [byId("before").value, byId("after").value]);
}

function update() {
  if (!slot.current) return;
  setChildren(byId("filled"), [card.element]);
  card.update();
  const hadFocus = [byId("fill"), byId("stop-fill")].includes(document.activeElement);
  byId("fill").hidden = Boolean(card.writer);
  byId("stop-fill").hidden = !card.writer;
  if (hadFocus) byId(card.writer ? "stop-fill" : "fill").focus();
}

function fillGap() {
  if (!requireValidSettings()) return;
  const length = byId("gap").valueAsNumber || undefined; // without one, the model chooses
  let lead = byId("before").value;
  let trail = byId("after").value;
  if (length) {
    // The server then takes the texts as they stand. A word's token starts with its space, so the spaces around the gap
    // belong to what follows them.
    lead = lead.replace(/ +$/, "");
    if (STARTS_WITH_WORD.test(trail)) trail = ` ${trail}`;
  }
  write([{ slot, ...fillingJob(infillModel(), { lead, trail, length }) }]);
  byId("filled").scrollIntoView({ block: "nearest" });
}

function fillingJob(model, { lead, trail, length }) {
  return { request: { ...settingsFor(model), prompt: lead, suffix: trail, length }, fields: { lead, trail, length } };
}
