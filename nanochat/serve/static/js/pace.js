// When each frame is shown. A pace is {slowdown, indexOf}, and `indexOf(reply)` is the frame to show now.
//
// Replies that are written side by side follow one clock, which counts the server's `seconds`: the time of each
// model's own passes. So whichever took less time is seen to finish first.

const MS_A_PASS = 150;
const SHORTEST_MS = 800;
const LONGEST_MS = 2500;
const SLOWDOWNS = [1, 2, 3, 5, 10, 20, 30, 50, 100, 200, 300, 500, 1000];

// For replies that were done in a blink, and are replayed slowly enough for their passes to be seen.
export function slowedPace(replies) {
  const seconds = Math.max(...replies.map(secondsSoFar));
  const frames = Math.max(...replies.map((reply) => reply.frames.length));
  const wantedMs = Math.min(LONGEST_MS, Math.max(SHORTEST_MS, frames * MS_A_PASS));
  const slowdown = SLOWDOWNS.findLast((factor) => factor * seconds * 1000 <= wantedMs) ?? 1;
  const start = performance.now();

  function indexOf(reply) {
    const clock = (performance.now() - start) / 1000 / slowdown;
    if (clock >= seconds) return reply.frames.length - 1;
    if (replies.length > 1) return indexAt(reply, clock);
    // With nothing to compare, all passes get the same time. The frames of a gap all come at its end.
    return Math.floor((clock / seconds) * (reply.frames.length - 1));
  }
  return { slowdown, indexOf };
}

// For replies that are still coming in, which are those that `unfinished()` returns. The clock waits for the last one.
export function livePace(unfinished) {
  const indexOf = (reply) => indexAt(reply, Math.min(...unfinished().map(secondsSoFar)));
  return { slowdown: 1, indexOf };
}

export function secondsSoFar(reply) {
  return reply.frames.at(-1)?.seconds ?? 0;
}

function indexAt(reply, clock) {
  return reply.frames.findLastIndex((frame) => frame.seconds <= clock);
}
