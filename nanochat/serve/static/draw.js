// Drawing a reply's tokens, each as a <span>. Text only ever goes in as text nodes, never as HTML.

import { create } from "./dom.js";
import { MASK, spell } from "./tokens.js";

// Stands for a mask while code blocks are looked for. A line that still has one opens no block.
const MASK_CHARACTER = "\u{FFFC}";
// Its groups are the opening fence's line, the code, and the closing fence. A block that is not closed runs to the end.
const CODE_BLOCK = /(^ *```[^\n`\u{FFFC}]*\n)([^]*?)(^ *```\n?|(?![^]))/gmu;

// Replaces the element's content with `lead`, the tokens, the `rejected` text struck out, and `trail`.
// `totalPasses` is how many the whole reply took, and scales the tint.
export function draw(element, { lead, tokens, rejected, trail, totalPasses }) {
  const texts = spell(tokens).map((text, position) => (tokens[position].id === MASK ? MASK_CHARACTER : text));
  const kinds = classifyCharacters(texts.join(""));
  element.replaceChildren(lead);
  let parent = element; // or the <pre> of the code block that is open
  let offset = 0;
  for (const [position, token] of tokens.entries()) {
    let span = null;
    for (const character of texts[position]) {
      const kind = kinds[offset];
      offset += character.length;
      if (kind !== "code") {
        parent = element;
      } else if (parent === element) {
        parent = element.appendChild(create("pre"));
      }
      if (kind === "fence") continue;
      // A token that crosses the edge of a code block gets a span on each side.
      if (span?.parentNode !== parent) span = parent.appendChild(tokenSpan(token, position, totalPasses));
      if (token.id !== MASK) span.textContent += character;
    }
  }
  if (rejected) parent.append(create("del", { textContent: rejected }));
  element.append(trail);
}

// For each UTF-16 unit of the text: "prose", "code", or "fence", which is not shown.
function classifyCharacters(text) {
  const kinds = new Array(text.length).fill("prose");
  for (const match of text.matchAll(CODE_BLOCK)) {
    const [block, openingFence, code] = match;
    const codeStart = match.index + openingFence.length;
    kinds.fill("fence", match.index, match.index + block.length);
    kinds.fill("code", codeStart, codeStart + code.length);
  }
  return kinds;
}

// It has no text yet. reply.css makes the tint from --step and --confidence, which both run from 0 to 1.
function tokenSpan(token, position, totalPasses) {
  const span = create("span");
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
