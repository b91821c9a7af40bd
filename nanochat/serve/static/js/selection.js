// Selecting a reply's tokens, in order to have them rewritten. `element` holds the spans that draw.js made.

import { MASK, spell } from "./tokens.js";

const KEY_DIRECTIONS = { ArrowLeft: -1, ArrowRight: 1 };

// The ids of the tokens with the selected ones masked, or null if none is. A calculator call stays as it is, because
// no gap may hold a special token.
export function maskSelection(element, tokens) {
  const texts = spell(tokens);
  const template = tokens.map((token) => token.id);
  for (const position of selectedPositions(element)) {
    if (tokens[position].inCall) continue;
    // The tokens before it that have no text of their own hold the first bytes of its character.
    let first = position;
    while (texts[first - 1] === "" && !tokens[first - 1].inCall) first -= 1;
    template.fill(MASK, first, position + 1);
  }
  return template.includes(MASK) ? template : null;
}

// The arrow keys move the selection a token at a time. With Shift they move only its free end, as in an editor.
export function selectByKey(element, event) {
  const direction = KEY_DIRECTIONS[event.key];
  const spans = [...element.querySelectorAll("span")]; // one for each position
  if (!direction || spans.length === 0) return;
  event.preventDefault();

  const selected = selectedPositions(element);
  const isExtending = event.shiftKey && selected.length > 0;
  const isBackward = isExtending ? isSelectedBackward() : direction < 0;
  if (isBackward) selected.reverse(); // the end that moves is now the last

  // With nothing selected, start just outside the text.
  const outside = direction > 0 ? -1 : spans.length;
  let focus = (selected.at(-1) ?? outside) + direction;
  while (spans[focus] && isBlank(spans[focus].textContent)) focus += direction;
  if (!spans[focus]) return;

  const anchor = isExtending ? selected[0] : focus;
  if (anchor <= focus) {
    getSelection().setBaseAndExtent(spans[anchor], 0, spans[focus], 1);
  } else {
    getSelection().setBaseAndExtent(spans[anchor], 1, spans[focus], 0);
  }
}

function isSelectedBackward() {
  const selection = getSelection();
  const range = selection.getRangeAt(0);
  return selection.focusNode === range.startContainer && selection.focusOffset === range.startOffset;
}

// The positions of the tokens that the selection covers, wholly or in part.
function selectedPositions(element) {
  const selection = getSelection();
  if (selection.isCollapsed) return [];
  const range = selection.getRangeAt(0);
  const spans = [...element.querySelectorAll("span")];
  // A double click often takes along the space that begins the next word's token, which does not select that token.
  return spans.filter((span) => !isBlank(selectedText(span, range))).map(positionOf);
}

// The part of the span's text that lies in the range.
function selectedText(span, range) {
  if (!span.firstChild || !range.intersectsNode(span)) return "";
  const overlap = new Range();
  overlap.selectNodeContents(span);
  if (span.contains(range.startContainer)) overlap.setStart(range.startContainer, range.startOffset);
  if (span.contains(range.endContainer)) overlap.setEnd(range.endContainer, range.endOffset);
  return overlap.toString();
}

function positionOf(span) {
  return Number(span.dataset.position);
}

function isBlank(text) {
  return text.trim() === "";
}
