// The menus of models, and the settings panel. A field's id is its key in a request, and its label's `data-needs` is
// the control that a model must have for the field to be shown and sent.

import { nameOf, problemWith, showProblem } from "./checks.js";
import { byId } from "./dom.js";
import { announce, listen } from "./events.js";
import { lastingMemory } from "./memory.js";
import { hasControl, modelNamed, server } from "./models.js";
import { openTab, showPanel, showTab } from "./panels.js";

const NUMBER_FIELDS = ["temperature", "max_tokens", "block", "steps", "length", "top_k", "top_p", "seed"];
const MENUS = ["model", "versus", "infill-model", "mode", "order", "tint", "theme"];
const LOOKS = ["tint", "theme"]; // which all tabs share at once. Another tab's models stay as they are.
const SHORTEST_PROMPT = 8; // tokens, with the special ones around a message and its reply

export function setUpSettings() {
  for (const id of [...NUMBER_FIELDS, ...MENUS, "refine"]) {
    byId(id).oninput = () => onEdit(id);
  }
  byId("gap").oninput = showSettings;
  window.addEventListener("storage", () => {
    LOOKS.forEach(restore);
    showSettings();
  });
  listen("settings", showSettings);
  listen("server", onServerBack);
  fillMenus();
  [...NUMBER_FIELDS, ...MENUS].forEach(restore);
  byId("refine").checked = Boolean(lastingMemory.get("refine"));
}

function onEdit(id) {
  lastingMemory.set(id, id === "refine" ? byId(id).checked : byId(id).value);
  announce("settings");
}

function restore(id) {
  setIfOffered(byId(id), lastingMemory.get(id));
}

// A stored value may name a model that this server lacks.
function setIfOffered(field, value) {
  const isOffered = !field.options || [...field.options].some((option) => option.value === value);
  if (value !== null && isOffered) field.value = value;
}

function fillMenus() {
  const names = server.models.map((model) => model.name);
  const able = server.models.filter((model) => model.fills);
  // Plain text is what a base model knows, so those come first.
  const forInfill = [...able.filter((model) => !model.chat), ...able.filter((model) => model.chat)];
  fillMenu("model", [], names);
  fillMenu("versus", [new Option("none", "")], names);
  fillMenu("infill-model", [], forInfill.map((model) => model.name));
  fillMenu("mode", [new Option("default", "")], Object.keys(server.modes));
  fillMenu("order", [new Option("default", "")], server.orders);
  byId("tab-infill").hidden = able.length === 0;
  for (const id of ["temperature", "top_k"]) {
    byId(id).placeholder = server.defaults[id];
  }

  // By default a chat model is compared with a chat model, and a base model with a base model.
  const [first, ...others] = server.models;
  byId("versus").value = others.find((model) => model.chat === first.chat)?.name ?? "";
}

function fillMenu(id, firstOptions, values) {
  byId(id).replaceChildren(...firstOptions, ...values.map((value) => new Option(value)));
}

// It has other models now. What was chosen stays, where it can.
function onServerBack() {
  const chosen = MENUS.map((id) => byId(id).value);
  fillMenus();
  MENUS.forEach((id, index) => setIfOffered(byId(id), chosen[index]));
  if (openTab() === "infill" && !infillModel()) showTab("chat");
  announce("settings");
}

// What is chosen

// One model, or two side by side.
export function chatModels() {
  const model = modelNamed(byId("model").value);
  const rival = modelNamed(byId("versus").value);
  return rival && rival !== model ? [model, rival] : [model];
}

// Chooses those of the models that the server has. If it has none of them, the choice stays.
export function chooseChatModels(names) {
  const [first, second] = names.filter(modelNamed);
  if (!first) return;
  byId("model").value = first;
  byId("versus").value = second ?? "";
  announce("settings");
}

// Undefined if none can fill a gap.
export function infillModel() {
  return modelNamed(byId("infill-model").value);
}

// The part of a request that the panel decides. An empty field is left out, so the server's default holds.
export function settingsFor(model) {
  const settings = { model: model.name };
  for (const id of NUMBER_FIELDS) {
    if (byId(id).value !== "") settings[id] = Number(byId(id).value);
  }
  if (model.modes.includes(byId("mode").value)) settings.mode = byId("mode").value;
  if (byId("order").value !== "") settings.order = byId("order").value;
  if (byId("refine").checked) settings.refine = server.refine;
  for (const label of controlLabels()) {
    if (label.hidden || !heeds(model, label.dataset.needs)) delete settings[label.dataset.needs];
  }
  return settings;
}

function controlLabels() {
  return document.querySelectorAll("[data-needs]");
}

// A model with modes has an order, steps and refinement only in its diffusion mode.
function heeds(model, control) {
  if (!hasControl(model, control)) return false;
  if (control === "mode" || !hasControl(model, "mode")) return true;
  return modeOf(model) === "diffusion";
}

// Of two models side by side, one may lack the chosen mode. It then keeps its default.
function modeOf(model) {
  const chosen = byId("mode").value;
  return model.modes.includes(chosen) ? chosen : model.defaults.mode;
}

// Checking

function numberFields() {
  const ids = openTab() === "infill" ? ["gap", ...NUMBER_FIELDS] : NUMBER_FIELDS;
  return ids.map(byId);
}

// Returns whether all numbers are allowed. If not, the user is taken to the first that is wrong.
export function requireValidSettings() {
  const wrong = numberFields().find(problemWith);
  if (!wrong) return true;
  if (byId("settings").contains(wrong)) showPanel("settings", true);
  if (byId("expert").contains(wrong)) byId("expert").open = true;
  wrong.focus();
  showProblem(wrong);
  return false;
}

// Sets a number, or with no value only reads it. Returns what to tell the user.
export function setNumber(id, value) {
  const field = byId(id);
  const before = field.value;
  if (value !== undefined) field.value = Number.isFinite(Number(value)) ? Number(value) : -1; // which none allows
  const problem = problemWith(field);
  if (problem) {
    field.value = before;
    return problem;
  }
  onEdit(id);
  return `${nameOf(field)} is ${field.value || field.placeholder}.`;
}

// Drawing

// Brings the panel and the page's colours in line with what is chosen.
function showSettings() {
  const isChat = openTab() === "chat";
  const models = isChat ? chatModels() : [infillModel()];
  byId("model-row").hidden = !isChat;
  byId("versus-row").hidden = !isChat || server.models.length < 2;
  byId("infill-model-row").hidden = isChat;
  byId("system-row").hidden = !isChat || !models.some((model) => model.chat);
  showModes(models);
  for (const label of controlLabels()) {
    label.hidden = !models.some((model) => heeds(model, label.dataset.needs));
  }
  if (!isChat) byId("length").closest("label").hidden = true; // the gap has a field of its own
  showDefaults(models);
  showLimits(models);
  numberFields().forEach(showProblem);
  document.documentElement.dataset.theme = byId("theme").value;
  document.documentElement.dataset.tint = byId("tint").value;
}

// Offers the modes that the models have, and says what the chosen one does.
function showModes(models) {
  const withModes = models.find((model) => hasControl(model, "mode"));
  if (!withModes) return;
  const menu = byId("mode");
  const [defaultOption, ...options] = menu.options;
  for (const option of options) {
    option.disabled = !models.some((model) => model.modes.includes(option.value));
    option.hidden = option.disabled;
  }
  if (menu.selectedOptions[0].disabled) menu.value = "";
  defaultOption.text = `default (${withModes.defaults.mode})`;
  const mode = menu.value || withModes.defaults.mode;
  byId("mode-help").textContent = `How a block model writes. ${mode}: ${server.modes[mode]}.`;
}

// What an empty field stands for, by the first of the models that has such a field.
function showDefaults(models) {
  const { defaults } = models.find((model) => model.controls.length > 0) ?? models[0];
  byId("steps").placeholder = defaults.steps ?? "auto";
  byId("block").placeholder = defaults.block;
  byId("max_tokens").placeholder = [...new Set(models.map((model) => model.max_tokens))].join(" and ");

  // Refinement extends the ancestral order, and so leaves no choice of order.
  const order = byId("order");
  const refines = byId("refine").checked;
  order.disabled = refines;
  order.options[0].text = refines ? "ancestral" : `default (${defaults.order})`;
  if (refines) order.value = "";
}

// Masks must fit in the context beside a prompt.
function showLimits(models) {
  const context = Math.min(...models.map((model) => model.context));
  for (const field of ["length", "block", "gap"].map(byId)) {
    field.max = context - SHORTEST_PROMPT;
    field.dataset.reason = `to fit the model's context of ${context}`;
  }
  const withSteps = models.filter((model) => heeds(model, "steps"));
  const block = Math.min(...withSteps.map((model) => settingsFor(model).block || model.defaults.block));
  byId("steps").max = server.max_steps_a_mask * block;
  byId("steps").dataset.reason = `for a block of ${block}`;
}
