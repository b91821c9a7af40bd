// From a reply's frames to its tokens and their text. A frame holds only what its pass changed.

export const MASK = -1;

const committedTexts = new WeakMap(); // by a reply's last frame. Each message that is sent needs all the earlier ones.

// The response as it stood after frames[index]. Each token is {id, bytes, confidence, inCall, pass, drafted}.
// One that the model did not write, such as a suffix's, has a confidence of null.
export function tokensAt(frames, index) {
  const tokens = [];
  for (const frame of frames.slice(0, index + 1)) {
    tokens.length = frame.size; // it shrinks when a draft is rejected, or EOS padding is dropped
    for (const [position, id, bytes, confidence, inCall] of frame.changes) {
      tokens[position] = { id, bytes, confidence, inCall, pass: frame.passes, drafted: false };
    }
  }
  const draftLength = frames[index]?.drafted ?? 0;
  for (const token of tokens.slice(tokens.length - draftLength)) {
    token.drafted = true;
  }
  return tokens;
}

// The part of a draft that this frame's pass rejected.
export function rejectedText(frame) {
  return frame?.struck ?? "";
}

export function hasCalculatorCall(frames) {
  return tokensAt(frames, frames.length - 1).some((token) => token.inCall);
}

// Each token's text. A character that spans several tokens belongs to the last of them, and the others get "".
export function spell(tokens) {
  const decoder = new TextDecoder("utf-8", { ignoreBOM: true });
  // `stream` keeps half a character for the next token, which a mask cannot complete.
  return tokens.map((token) => decoder.decode(Uint8Array.from(token.bytes), { stream: token.id !== MASK }));
}

// The reply up to its first mask or draft, which is all that a stopped reply has said.
export function committedText(frames) {
  const lastFrame = frames.at(-1);
  if (!lastFrame) return "";
  if (!committedTexts.has(lastFrame)) committedTexts.set(lastFrame, spellCommitted(frames));
  return committedTexts.get(lastFrame);
}

function spellCommitted(frames) {
  const tokens = tokensAt(frames, frames.length - 1);
  const end = tokens.findIndex((token) => token.id === MASK || token.drafted);
  const committed = end < 0 ? tokens : tokens.slice(0, end);
  return spell(committed).join("");
}
