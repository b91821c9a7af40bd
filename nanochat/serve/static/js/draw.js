// Drawing a reply's tokens, each as a <span>. Text only ever goes in as text nodes, never as HTML.

import { create } from "./dom.js";
import { MASK, rejectedText, spell, tokensAt } from "./tokens.js";

// Replaces the element's content with the reply as it stood after frames[index].
export function drawTokens(element, { lead, frames, trail }, index) {
  const tokens = tokensAt(frames, index);
  const texts = spell(tokens);
  const totalPasses = frames.at(-1)?.passes ?? 0;
  const spans = tokens.map((token, position) => tokenSpan(token, texts[position], position, totalPasses));
  const rejected = index < frames.length - 1 ? rejectedText(frames[index]) : "";
  element.replaceChildren(lead ?? "", ...spans);
  if (rejected) element.append(create("del", { textContent: rejected }));
  element.append(trail ?? "");
}

// turns.css makes the tint from --step and --confidence, which both run from 0 to 1.
function tokenSpan(token, text, position, totalPasses) {
  const span = create("span", { textContent: token.id === MASK ? "" : text });
  span.dataset.position = position;
  if (token.id === MASK) {
    span.className = "mask";
  } else if (token.drafted) {
    span.className = "drafted";
  } else if (token.confidence !== null) {
    span.className = "written";
    span.title = `pass ${token.pass}, confidence ${token.confidence}`;
    span.style.setProperty("--step", (token.pass - 1) / Math.max(1, totalPasses - 1));
    span.style.setProperty("--confidence", token.confidence);
  }
  return span;
}
