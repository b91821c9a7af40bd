// Which parts of the page are shown: one of the two tabs, the list of chats, and the settings.

import { byId } from "./dom.js";
import { announce } from "./events.js";
import { tabMemory } from "./memory.js";

const PANELS = ["sidebar", "settings"];
const narrowScreen = matchMedia("(max-width: 60rem)"); // as in layout.css, where a panel then takes the tab's place

export function setUpPanels() {
  for (const name of PANELS) {
    byId(`toggle-${name}`).onclick = () => showPanel(name, byId(name).hidden);
  }
  byId("tab-chat").onclick = () => showTab("chat");
  byId("tab-infill").onclick = () => showTab("infill");
  narrowScreen.onchange = fitPanels;
  fitPanels();
}

function fitPanels() {
  if (narrowScreen.matches) showPanel("settings", false);
  showPanel("sidebar", !narrowScreen.matches);
}

export function showPanel(name, isShown) {
  if (isShown) uncoverTab();
  byId(name).hidden = !isShown;
  byId(`toggle-${name}`).ariaExpanded = String(isShown);
}

function uncoverTab() {
  if (narrowScreen.matches) PANELS.forEach((name) => showPanel(name, false));
}

// Returns whether there was one.
export function closeCoveringPanel() {
  const covering = PANELS.find((name) => narrowScreen.matches && !byId(name).hidden);
  if (!covering) return false;
  showPanel(covering, false);
  byId(`toggle-${covering}`).focus();
  return true;
}

export function openTab() {
  return byId("chat").hidden ? "infill" : "chat";
}

export function showTab(name) {
  for (const id of ["chat", "infill"]) {
    byId(id).hidden = id !== name;
    byId(`tab-${id}`).ariaPressed = String(id === name);
  }
  tabMemory.set("tab", name);
  uncoverTab();
  announce("settings");
}
