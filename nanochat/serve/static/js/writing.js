// The replies that are being written. Their frames are received as fast as they come, and shown as pace.js says.
// A reply goes on when its chat is left.

import { generate, Refusal } from "./api.js";
import { announce, sleep } from "./events.js";
import { livePace, slowedPace } from "./pace.js";
import { newId } from "./slot.js";

const TICK_MS = 50;
const BLINK_MS = 500; // replies that are complete by then are replayed slowly

const writers = new Map(); // by the id of their reply

// Undefined unless this tab is writing the reply.
export function writerOf(reply) {
  return writers.get(reply?.id);
}

// Each job is {slot, request, fields}, and adds to its slot a reply that starts with those fields.
// Returns {replies, refusal} when they are done. `refusal` is the server's reason, if it refused them all.
export async function write(jobs) {
  const race = jobs.length > 1 ? newId() : undefined;
  const group = jobs.map((job) => new Writer(job, race));
  const replies = group.map((writer) => writer.reply);
  announce("records");

  const received = Promise.all(group.map((writer) => writer.receive()));
  const unfinished = () => group.filter((writer) => writer.isReceiving).map((writer) => writer.reply);
  const wantsMotion = !matchMedia("(prefers-reduced-motion: reduce)").matches;
  if (wantsMotion) await Promise.race([received, sleep(BLINK_MS)]);
  const pace = wantsMotion && unfinished().length === 0 ? slowedPace(replies) : livePace(unfinished);
  replies.forEach((reply) => (reply.slowdown = pace.slowdown));

  while (true) {
    group.forEach((writer) => writer.advance(pace.indexOf(writer.reply)));
    if (group.every((writer) => writer.isDone)) break;
    announce("progress");
    await sleep(TICK_MS);
  }
  const wereAllRefused = group.every((writer) => writer.wasRefused);
  return { replies, refusal: wereAllRefused ? replies[0].error : null };
}

class Writer {
  constructor({ slot, request, fields }, race) {
    this.slot = slot;
    this.request = request;
    this.connection = new AbortController();
    this.shownIndex = -1; // of the frame on screen
    this.lastHeard = performance.now();
    this.isReceiving = true;
    this.isHurried = false;
    this.isDone = false;
    this.wasRefused = false;
    this.reply = slot.add({ kind: "reply", model: request.model, frames: [], dropped: 0, race, ...fields });
    writers.set(this.reply.id, this);
  }

  // For how long the server has sent nothing, while more is expected.
  get silentSeconds() {
    return this.isReceiving ? (performance.now() - this.lastHeard) / 1000 : 0;
  }

  async receive() {
    const reply = this.reply;
    try {
      for await (const event of generate(this.request, this.connection.signal)) {
        if (this.isDone) break;
        this.lastHeard = performance.now();
        if (event.changes) {
          reply.frames.push(event);
        } else {
          reply.seed = event.seed;
          reply.dropped += event.dropped;
        }
      }
      if (!this.isDone && !reply.frames.at(-1)?.finish) {
        announce("outage");
        reply.error = "The server broke off.";
      }
    } catch (error) {
      if (!this.isDone) reply.error = error.message;
      this.wasRefused = error instanceof Refusal;
    }
    this.isReceiving = false;
  }

  advance(index) {
    if (this.isDone) return;
    const lastIndex = this.reply.frames.length - 1;
    this.shownIndex = this.isHurried ? lastIndex : index;
    if (!this.isReceiving && this.shownIndex === lastIndex) this.finish();
  }

  // From now on, it shows all that has come.
  hurry() {
    this.isHurried = true;
    this.advance();
  }

  // The reply ends with what is on screen, even if the server has sent more.
  stop() {
    this.connection.abort();
    this.reply.frames.length = this.shownIndex + 1;
    this.finish();
  }

  finish() {
    const { reply, request } = this;
    const finish = reply.frames.at(-1)?.finish;
    const hasFixedLength = Boolean(request.length || request.template);
    const isClosed = request.template ? request.closed : request.suffix === undefined;
    reply.stopped = !finish && !reply.error;
    reply.cut = finish === "length" && !hasFixedLength;
    reply.ended = Boolean(finish) && !reply.cut && isClosed;
    this.isDone = true;
    writers.delete(reply.id);
    this.slot.save(reply);
  }
}

// Whoever leaves the page keeps all that has come.
window.addEventListener("pagehide", () => {
  for (const writer of writers.values()) {
    writer.connection.abort();
    writer.finish();
  }
});
