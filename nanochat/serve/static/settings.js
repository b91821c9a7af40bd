// The settings panel. A field's id is its key in a request, and its label's `data-needs` is the control that a model
// must have for the field to be shown and sent.

import { byId } from "./dom.js";
import { hasControl, modelNamed, server } from "./models.js";

const NUMBER_FIELDS = ["steps", "block", "max_tokens", "length", "temperature", "top_k", "seed"];
const FIELDS = [...NUMBER_FIELDS, "model", "versus", "mode", "order", "tint", "theme"];

// Fills the menus, and puts back what was stored. The menu of models depends on the tab, so app.js fills that one.
export function setUpSettings(stored) {
  addOptions("versus", "nothing", server.models.map((model) => model.name));
  addOptions("mode", "default", Object.keys(server.modes));
  addOptions("order", "default", server.orders);
  for (const [id, value] of Object.entries(server.defaults)) {
    byId(id).placeholder = value;
  }

  // By default a chat model is compared with a chat model, and a base model with a base model.
  const [first, ...others] = server.models;
  const rival = others.find((model) => model.chat === first.chat);
  byId("versus").value = rival?.name ?? "";

  for (const id of FIELDS) {
    if (canHold(byId(id), stored[id])) byId(id).value = stored[id];
  }
  byId("refine").checked = Boolean(stored.refine);
}

function addOptions(id, emptyLabel, values) {
  byId(id).append(new Option(emptyLabel, ""), ...values.map((value) => new Option(value)));
}

// A stored value may name a model that this server lacks.
function canHold(field, value) {
  if (value === undefined) return false;
  if (!field.options) return true;
  return [...field.options].some((option) => option.value === value);
}

// Everything in the panel, to be stored.
export function readFields() {
  const values = Object.fromEntries(FIELDS.map((id) => [id, byId(id).value]));
  return { ...values, refine: byId("refine").checked };
}

// One model, or two in a chat that is side by side.
export function chosenModels() {
  const model = modelNamed(byId("model").value);
  const rival = modelNamed(byId("versus").value);
  const isChatTab = !byId("chat").hidden;
  return isChatTab && rival && rival !== model ? [model, rival] : [model];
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
    if (!heeds(model, label.dataset.needs)) delete settings[label.dataset.needs];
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

// Brings the panel and the page's colours in line with what is chosen.
export function showSettings() {
  const models = chosenModels();
  for (const label of controlLabels()) {
    label.hidden = !models.some((model) => heeds(model, label.dataset.needs));
  }
  byId("versus-row").hidden = server.models.length < 2 || byId("chat").hidden;
  showModes(models);
  showDefaults(models);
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
  byId("mode-help").textContent = server.modes[menu.value || withModes.defaults.mode];
}

// What an empty field stands for, by the first of the models that has such a field.
function showDefaults(models) {
  const { defaults } = models.find((model) => model.controls.length > 0) ?? models[0];
  byId("steps").placeholder = defaults.steps ?? "auto";
  byId("block").placeholder = defaults.block;

  // Refinement extends the ancestral order, and so leaves no choice of order.
  const order = byId("order");
  const refines = byId("refine").checked;
  order.disabled = refines;
  order.options[0].text = refines ? "ancestral" : `default (${defaults.order})`;
  if (refines) order.value = "";
}
