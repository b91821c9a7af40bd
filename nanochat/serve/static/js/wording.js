// What the page says about a reply: its cost, how it ended, and who won a race.

import { secondsSoFar } from "./pace.js";

const PATIENCE_SECONDS = 2;

export function count(number, singular, plural = `${singular}s`) {
  return `${number} ${number === 1 ? singular : plural}`;
}

function duration(seconds) {
  if (seconds >= 1) return `${seconds.toFixed(2)} s`;
  return `${(1000 * seconds).toFixed(seconds < 0.01 ? 1 : 0)} ms`;
}

// The clock in a card's heading.
export function describeTime(frame) {
  return frame?.passes ? `${duration(frame.seconds)} · ${count(frame.passes, "pass", "passes")}` : "";
}

export function describeCost({ frames, seed }) {
  const firstWithText = frames.find((frame) => frame.written);
  if (!firstWithText) return "";
  const { written, passes, seconds } = frames.at(-1);
  const parts = [
    `${count(written, "token")} in ${count(passes, "forward pass", "forward passes")}`,
    `first text ${Math.round(1000 * firstWithText.seconds)} ms`,
    `${count(Math.round(written / seconds), "token")}/s`,
    `seed ${seed}`,
  ];
  return parts.join(" · ");
}

// In place of the cost, while the reply is being written.
export function describeProgress(writer) {
  const silence = Math.floor(writer.silentSeconds);
  if (silence >= PATIENCE_SECONDS) return `Waiting for the server (${silence} s)…`;
  const { slowdown } = writer.reply;
  return slowdown > 1 && !writer.isHurried ? `Shown ${slowdown}× slower than it ran.` : "Writing…";
}

export function describeOutcome({ frames, error, stopped, cut, dropped }) {
  const notes = [];
  const finish = frames.at(-1)?.finish;
  if (error) notes.push(error);
  if (stopped) notes.push("Stopped.");
  if (!finish && !error && !stopped) notes.push("Unfinished. Another tab is writing it, or was.");
  if (finish && frames.at(-1).size === 0) notes.push("The model wrote nothing.");
  if (cut) notes.push("Cut off at the limit of tokens.");
  if (dropped === 1) notes.push("The oldest message no longer fits the model's context, and was left out.");
  if (dropped > 1) notes.push(`The oldest ${dropped} messages no longer fit the model's context, and were left out.`);
  return notes.join(" ");
}

export function isRace(replies) {
  return replies.length === 2 && Boolean(replies[0].race) && replies[0].race === replies[1].race;
}

// Of two replies that were written side by side, the one that finished in less time than the other has taken.
export function winnerOf(replies) {
  if (!isRace(replies) || replies.some((reply) => reply.error)) return null;
  const [first, second] = replies.toSorted((a, b) => secondsSoFar(a) - secondsSoFar(b));
  return first.frames.at(-1)?.finish ? first : null;
}

// Returns {verdict, terms}, which are empty unless both replies of a race have finished.
export function describeRace(replies) {
  const winner = winnerOf(replies);
  const other = replies.find((reply) => reply !== winner);
  if (!winner || !other.frames.at(-1)?.finish) return { verdict: "", terms: "" };
  const total = ({ seconds, passes }) => `${duration(seconds)} for ${count(passes, "pass", "passes")}`;
  const shown = winner.slowdown > 1 ? ` Both were shown ${winner.slowdown}× slower.` : "";
  return {
    verdict: `${winner.model} finished first: ${total(winner.frames.at(-1))}, against ${total(other.frames.at(-1))}.`,
    terms: `Each time counts only that model's own passes.${shown}`,
  };
}
