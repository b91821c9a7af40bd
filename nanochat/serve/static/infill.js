// The infill tab: a gap between two texts.

import { byId } from "./dom.js";
import { newRecord } from "./history.js";
import { server } from "./models.js";
import { Reply } from "./reply.js";
import { run } from "./running.js";
import { chosenModels, settingsFor } from "./settings.js";

const STARTS_WITH_WORD = /^[\p{L}\p{N}]/u;

const ableModels = server.models.filter((model) => model.fills);
const baseModels = ableModels.filter((model) => !model.chat);
const chatModels = ableModels.filter((model) => model.chat);
// Plain text is what a base model knows, so those come first.
export const infillModels = [...baseModels, ...chatModels];

export function setUpInfill() {
  byId("tab-infill").hidden = infillModels.length === 0;
  byId("before").value = baseModels[0]?.examples[0] ?? "";
  byId("infill-form").onsubmit = fillGap;
}

function fillGap(event) {
  event.preventDefault();
  const length = byId("gap").valueAsNumber || undefined; // without one, the model chooses
  let prompt = byId("before").value;
  let suffix = byId("after").value;
  if (length) {
    // The server then takes the texts as they stand. A word's token starts with its space, so the spaces around the gap
    // belong to what follows them.
    prompt = prompt.replace(/ +$/, "");
    if (STARTS_WITH_WORD.test(suffix)) suffix = ` ${suffix}`;
  }

  const [model] = chosenModels();
  const makeRequest = () => ({ ...settingsFor(model), prompt, suffix, length });
  const reply = new Reply({ ...newRecord(model, prompt), trail: suffix }, makeRequest, { canRegenerate: false });
  byId("filled").replaceChildren(reply.element);
  run([reply]);
}
