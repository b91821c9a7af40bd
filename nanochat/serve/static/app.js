// The page: settings, the conversation, and the infill tab.

import { describeServer } from "./api.js";
import { Reply, replyText } from "./reply.js";

const $ = (id) => document.getElementById(id);
const STORE = "nanochat-diffusion";
const NUMBERS = ["steps", "block", "max_tokens", "length", "temperature", "top_k", "seed"];
const FIELDS = [...NUMBERS, "model", "versus", "mode", "order", "tint", "theme"];
const HELP =
  "Enter sends, Shift+Enter adds a line, Esc stops. In a reply, the arrow keys and Shift select words, and Enter " +
  "rewrites them. Commands: /temperature N, /topk N, /clear, /help.";

const server = await describeServer().catch((error) => {
  $("notice").textContent = `The server did not answer (${error.message}). Start it, and reload this page.`;
  throw error;
});
const modelNamed = (name) => server.models.find((model) => model.name === name);
const stored = JSON.parse(localStorage.getItem(STORE)) ?? {};
let turns = stored.turns ?? []; // {question, replies: [data]}
for (const data of turns.flatMap((turn) => turn.replies)) data.stopped ||= !data.error && !data.frames.at(-1)?.finish;
let running = null; // the AbortController of the work in hand

function save() {
  const settings = { ...Object.fromEntries(FIELDS.map((id) => [id, $(id).value])), refine: $("refine").checked };
  try {
    localStorage.setItem(STORE, JSON.stringify({ settings, turns }));
  } catch {
    $("notice").textContent = "The browser has no room to keep this chat for a reload. Start a new one.";
  }
}

// Settings

const chosenModels = () => [...new Set([$("model").value, $("infill").hidden && $("versus").value])].map(modelNamed).filter(Boolean);

// A model with modes has an order, steps and refinement only in its diffusion mode.
function controlsOf(model) {
  const denoises = !model.controls.includes("mode") || ($("mode").value || model.defaults.mode) === "diffusion";
  return denoises ? model.controls : ["mode"];
}

function showSettings() {
  const models = chosenModels();
  for (const label of document.querySelectorAll("[data-needs]")) {
    label.hidden = !models.some((model) => controlsOf(model).includes(label.dataset.needs));
  }
  const { defaults } = models.find((model) => model.controls.length) ?? models[0];
  $("mode").options[0].text = `default (${models.find((model) => model.controls.includes("mode"))?.defaults.mode})`;
  $("order").disabled = $("refine").checked; // refinement has its own order
  $("order").options[0].text = $("refine").checked ? "ancestral" : `default (${defaults.order})`;
  if ($("refine").checked) $("order").value = "";
  $("steps").placeholder = defaults.steps ?? "auto";
  $("block").placeholder = defaults.block;
  $("versus-row").hidden = server.models.length < 2 || !$("infill").hidden;
  Object.assign(document.documentElement.dataset, { theme: $("theme").value, tint: $("tint").value });
  $("welcome-text").textContent = models[0].chat
    ? "Ask something, or try one of these."
    : "This is a base model: it continues your text rather than answering it.";
  $("examples").replaceChildren(
    ...models[0].examples.map((text) => Object.assign(document.createElement("button"), { textContent: text, onclick: () => send(text) })),
  );
}

function settingsFor(model) {
  const values = Object.fromEntries(NUMBERS.filter((id) => $(id).value !== "").map((id) => [id, Number($(id).value)]));
  for (const id of ["mode", "order"]) values[id] = $(id).value || undefined;
  values.refine = $("refine").checked ? server.refine : undefined;
  for (const { dataset } of document.querySelectorAll("[data-needs]")) {
    if (!controlsOf(model).includes(dataset.needs)) delete values[dataset.needs];
  }
  return { model: model.name, ...values };
}

// Running

// `work` is a list of [reply, request]. Starting some stops whatever came before.
async function run(work) {
  running?.abort();
  const controller = (running = new AbortController());
  const scroller = $("scroller");
  let top = scroller.scrollTop;
  const follow = () => {
    if (scroller.scrollTop < top || !$("turns").lastChild?.contains(work[0][0].element)) return; // the reader is elsewhere
    scroller.scrollTop = scroller.scrollHeight;
    top = scroller.scrollTop;
  };
  showBusy(true);
  await Promise.all(work.map(([reply, request]) => reply.run(request, controller.signal, follow)));
  follow();
  if (running === controller) showBusy(false);
  save();
}

function showBusy(busy) {
  const hadFocus = document.activeElement === $("stop");
  [$("send").hidden, $("stop").hidden] = [busy, !busy];
  [$("fill").hidden, $("stop-fill").hidden] = [busy, !busy];
  for (const button of document.querySelectorAll(".actions button")) button.disabled = busy;
  if (hadFocus) $("message").focus();
}

// `request` is a function, since the settings and the earlier replies may have changed by the time it is needed.
function makeReply(data, request, canRegenerate) {
  const reply = new Reply(data, modelNamed(data.model), {
    regenerate: canRegenerate && (() => run([[reply, request()]])),
    rewrite: (template) => run([[reply, { ...request(), template, closed: Boolean(data.ended) }]]),
  });
  return reply;
}

// Chat

// Each model goes on from its own earlier replies, where it has any.
function chatRequest(index, model) {
  const messages = [];
  for (const { question, replies } of turns.slice(0, index)) {
    const answer = replyText(replies.find((data) => data.model === model.name) ?? replies[0]);
    if (answer) messages.push({ role: "user", content: question }, { role: "assistant", content: answer });
  }
  // Keep within the server's limits on a request. The model's context is smaller still.
  while (messages.length > 400 || (messages.length && JSON.stringify(messages).length > 24000)) messages.splice(0, 2);
  return { ...settingsFor(model), messages: [...messages, { role: "user", content: turns[index].question }] };
}

function addTurn(turn, index) {
  const element = Object.assign(document.createElement("div"), { className: "turn" });
  const question = Object.assign(document.createElement("p"), { className: "question", textContent: turn.question });
  const row = Object.assign(document.createElement("div"), { className: "replies" });
  const replies = turn.replies.map((data) => makeReply(data, () => chatRequest(index, modelNamed(data.model)), true));
  row.append(...replies.map((reply) => reply.element));
  element.append(question, row);
  $("turns").append(element);
  $("welcome").hidden = true;
  $("scroller").scrollTop = $("scroller").scrollHeight;
  return replies;
}

function send(question) {
  const models = chosenModels();
  const turn = { question, replies: models.map((model) => ({ model: model.name, lead: model.chat ? "" : question, frames: [] })) };
  const index = turns.push(turn) - 1;
  save();
  $("message").focus();
  run(addTurn(turn, index).map((reply, i) => [reply, chatRequest(index, models[i])]));
}

function newChat() {
  running?.abort();
  showBusy(false); // at once, or a message typed before the old reply winds down would not be sent
  turns = [];
  $("turns").replaceChildren();
  $("welcome").hidden = false;
  showTab("chat");
  $("message").focus();
}

function runCommand(name, value) {
  const field = { "/temperature": $("temperature"), "/topk": $("top_k") }[name];
  if (name === "/clear") return newChat();
  if (!field) return HELP;
  const before = field.value;
  if (value !== undefined) field.value = value;
  if (field.checkValidity() && (value === undefined || field.value)) return `${name.slice(1)} is ${field.value || field.placeholder}.`;
  field.value = before;
  return `${name.slice(1)} must be from ${field.min} to ${field.max}.`;
}

$("composer").onsubmit = (event) => {
  event.preventDefault();
  const text = $("message").value.trim();
  const isCommand = /^\/(temperature|topk|clear|help)\b/.test(text);
  if (!text || (!isCommand && $("send").hidden)) return;
  $("message").value = "";
  $("notice").textContent = (isCommand ? runCommand(...text.split(/\s+/)) : send(text)) ?? "";
  save();
};
$("message").onkeydown = (event) => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  $("composer").requestSubmit();
};

// Infill

$("infill-form").onsubmit = (event) => {
  event.preventDefault();
  // A word's token starts with its space, so the spaces around the gap belong to what follows them.
  const prompt = $("before").value.replace(/ +$/, "");
  const suffix = $("after").value.replace(/^(?=[\p{L}\p{N}])/u, " ");
  const model = chosenModels()[0];
  const request = () => ({ ...settingsFor(model), prompt, suffix, length: $("gap").valueAsNumber });
  const reply = makeReply({ model: model.name, lead: prompt, frames: [] }, request, false);
  $("filled").replaceChildren(reply.element);
  run([[reply, request()]]);
};

// Each tab remembers its model. Plain text is what a base model knows, so infill prefers one.
const infillers = server.models.filter((model) => model.controls.includes("infill")).sort((a, b) => a.chat - b.chat);
const tabModels = { chat: stored.settings?.model };

function showTab(name) {
  if ($("model").value) tabModels[$("infill").hidden ? "chat" : "infill"] = $("model").value;
  for (const tab of ["chat", "infill"]) {
    $(tab).hidden = tab !== name;
    $(`tab-${tab}`).ariaPressed = String(tab === name);
  }
  const models = name === "infill" ? infillers : server.models;
  $("model").replaceChildren(...models.map((model) => new Option(model.name, model.name, false, model.name === tabModels[name])));
  $("toggle-settings").ariaExpanded = "false";
  showSettings();
}

// Start

$("versus").append(new Option("nothing", ""), ...server.models.map((model) => new Option(model.name)));
$("mode").append(new Option("", ""), ...server.modes.map((mode) => new Option(mode)));
$("order").append(new Option("", ""), ...server.orders.map((order) => new Option(order)));
$("versus").value = server.models.slice(1).find((model) => model.chat === server.models[0].chat)?.name ?? "";
for (const [id, value] of Object.entries(server.defaults)) $(id).placeholder = value;
for (const id of FIELDS) {
  const value = stored.settings?.[id];
  if (value !== undefined && (!$(id).options || [...$(id).options].some((option) => option.value === value))) $(id).value = value;
}
$("refine").checked = Boolean(stored.settings?.refine);
$("tab-infill").hidden = !infillers.length;
$("before").value = infillers.find((model) => !model.chat)?.examples[0] ?? "";
$("settings").onchange = () => (showSettings(), save());
$("tab-chat").onclick = () => showTab("chat");
$("tab-infill").onclick = () => showTab("infill");
$("new-chat").onclick = () => (newChat(), save());
$("stop").onclick = $("stop-fill").onclick = () => running.abort();
$("toggle-settings").onclick = ({ target }) => (target.ariaExpanded = String(target.ariaExpanded !== "true"));
document.addEventListener("keydown", (event) => event.key === "Escape" && running?.abort());
addEventListener("pagehide", () => $("send").hidden && save());
showTab("chat");
turns.forEach(addTurn);
$("message").focus();
