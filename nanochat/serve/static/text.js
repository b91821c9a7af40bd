// From a reply's frames to its words on the page. Text only ever goes in as text nodes, never as HTML.

const MASK = -1;

// The tokens after `step` frames: {token, bytes, confidence, inCall, pass}. A token that was given has no confidence.
export function tokensAt(frames, step) {
  const tokens = [];
  for (const frame of frames.slice(0, step + 1)) {
    tokens.length = frame.size;
    for (const [position, token, bytes, confidence, inCall] of frame.changes) {
      tokens[position] = { token, bytes, confidence, inCall, pass: frame.passes };
    }
  }
  const drafted = frames[Math.min(step, frames.length - 1)]?.drafted;
  for (const token of drafted ? tokens.slice(-drafted) : []) token.drafted = true; // not yet checked
  return tokens;
}

// A character that spans several tokens is shown with the last of them.
function spell(tokens) {
  const decoder = new TextDecoder("utf-8", { ignoreBOM: true });
  return tokens.map(({ token, bytes }) => decoder.decode(Uint8Array.from(bytes), { stream: token !== MASK }));
}

// Up to the first mask or draft, which is all that a stopped reply has said.
export function plainText(tokens) {
  const end = tokens.findIndex(({ token, drafted }) => token === MASK || drafted);
  return spell(end < 0 ? tokens : tokens.slice(0, end)).join("");
}

export function draw(element, lead, tokens, passes, struck) {
  const texts = spell(tokens).map((text, i) => (tokens[i].token === MASK ? "\u{FFFC}" : text));
  // For each character: "fence" (left out), "code", or undefined for prose. An open fence runs to the end.
  const kinds = [];
  for (const match of texts.join("").matchAll(/(^ *```[^\n`\u{FFFC}]*\n)([^]*?)(^ *```\n?|(?![^]))/gmu)) {
    let at = match.index;
    for (const [part, kind] of [[match[1], "fence"], [match[2], "code"], [match[3], "fence"]]) {
      for (let i = 0; i < part.length; i++) kinds[at++] = kind;
    }
  }
  element.replaceChildren(lead);
  let offset = 0;
  let block = null;
  tokens.forEach(({ token, confidence, pass, drafted }, position) => {
    let span = null;
    for (const character of texts[position]) {
      const kind = kinds[offset];
      offset += character.length;
      if (kind !== "code") block = null;
      if (kind === "fence") continue;
      if (kind === "code") block ??= element.appendChild(document.createElement("pre"));
      if (span?.parentNode !== (block ?? element)) {
        span = (block ?? element).appendChild(document.createElement("span"));
        span.dataset.position = position;
        if (token === MASK) span.className = "mask";
        else if (drafted) span.className = "drafted";
        else if (confidence !== null) {
          span.className = "written";
          span.title = `pass ${pass}, confidence ${confidence}`;
          span.style.setProperty("--step", (pass - 1) / Math.max(1, passes - 1));
          span.style.setProperty("--confidence", confidence);
        }
      }
      if (token !== MASK) span.textContent += character;
    }
  });
  if (struck) (block ?? element).append(Object.assign(document.createElement("del"), { textContent: struck }));
}

// The positions of the tokens that the selection covers, wholly or in part.
function selectedPositions(element) {
  const selection = getSelection();
  if (selection.isCollapsed) return [];
  const range = selection.getRangeAt(0);
  const positions = [];
  for (const span of element.querySelectorAll("span")) {
    if (!span.firstChild || !range.intersectsNode(span)) continue;
    const part = new Range();
    part.selectNodeContents(span);
    if (span.contains(range.startContainer)) part.setStart(range.startContainer, range.startOffset);
    if (span.contains(range.endContainer)) part.setEnd(range.endContainer, range.endOffset);
    if (!part.toString().trim()) continue; // a double click often takes the next word's space along
    positions.push(Number(span.dataset.position));
  }
  return positions;
}

// The reply's tokens with the selected ones masked, or null if none is. A calculator call stays: no gap may hold one.
export function maskSelection(element, tokens) {
  const texts = spell(tokens);
  const template = tokens.map(({ token }) => token);
  for (let position of selectedPositions(element).filter((position) => !tokens[position].inCall)) {
    // Tokens with no text of their own are the first bytes of this one's character.
    do template[position--] = MASK;
    while (texts[position] === "" && !tokens[position].inCall);
  }
  return template.includes(MASK) ? template : null;
}

// Arrow keys move the selection a token at a time, and with Shift extend it.
export function selectByKey(element, event) {
  const move = { ArrowLeft: -1, ArrowRight: 1 }[event.key];
  const spans = [...element.querySelectorAll("span")];
  if (!move || !spans.length) return;
  event.preventDefault();
  const chosen = selectedPositions(element);
  const touched = spans.flatMap((span, i) => (chosen.includes(Number(span.dataset.position)) ? [i] : []));
  const edge = move > 0 ? (touched.at(-1) ?? -1) : (touched[0] ?? spans.length);
  let next = edge + move;
  while (spans[next] && !spans[next].textContent.trim()) next += move;
  if (!spans[next]) return;
  const ends = event.shiftKey ? [...touched, next] : [next];
  const [first, last] = [spans[Math.min(...ends)], spans[Math.max(...ends)]];
  getSelection().setBaseAndExtent(first, 0, last, last.childNodes.length);
}
