// What an empty chat says about the chosen models, and the prompts that are suggested in every chat.

import { chatWriters, openChat } from "./chat.js";
import { sendText } from "./composer.js";
import { byId, create, onSingleClick, setChildren } from "./dom.js";
import { listen } from "./events.js";
import { hasControl } from "./models.js";
import { chatModels } from "./settings.js";
import { count } from "./wording.js";

const SUGGESTIONS = 4; // at a time, in the model's order
const ANY_CHAT_MODEL = "A model knows only what was in its training text, and can be wrong while it sounds sure.";
const ANY_BASE_MODEL = "A base model continues your text. It does not answer it, or read the earlier turns.";

const buttons = new Map(); // by their text

export function setUpWelcome() {
  listen("records", update);
  listen("settings", update);
  update();
}

function update() {
  const models = chatModels();
  const asked = openChat.questions.map((question) => question.text);
  byId("welcome").hidden = asked.length > 0;
  byId("legend").hidden = asked.length > 0;
  byId("welcome-title").textContent = models.map((model) => model.name).join(" and ");
  byId("welcome-text").textContent = describe(models);
  byId("legend-mask").hidden = !models.some((model) => model.controls.length > 0);
  byId("legend-draft").hidden = !models.some((model) => hasControl(model, "mode"));

  const unasked = models[0].examples.filter((text) => !asked.includes(text));
  setChildren(byId("examples"), [...new Set(unasked)].slice(0, SUGGESTIONS).map(buttonFor));
  byId("examples").inert = chatWriters().length > 0;
}

function describe(models) {
  const context = Math.min(...models.map((model) => model.context));
  const aboutContext = `The context holds ${count(context, "token")}, which are words or parts of words.`;
  return [...descriptionLines(models), aboutContext].join("\n");
}

// A model's own description speaks of one model, so under two names it must say of which.
function descriptionLines(models) {
  const descriptions = models.map((model) => model.description || (model.chat ? ANY_CHAT_MODEL : ANY_BASE_MODEL));
  const areAlike = new Set(descriptions).size === 1;
  if (!areAlike) return models.map((model, index) => `${model.name}: ${descriptions[index]}`);
  const isShared = models.length > 1 && models[0].description;
  return [isShared ? `About each of the two: ${descriptions[0]}` : descriptions[0]];
}

function buttonFor(text) {
  if (!buttons.has(text)) {
    const button = create("button", { textContent: text });
    onSingleClick(button, () => sendText(text));
    buttons.set(text, button);
  }
  return buttons.get(text);
}
