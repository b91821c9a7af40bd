// One reply's card: it streams in, can be replayed, and offers to be rewritten.

import { generate } from "./api.js";
import { byId } from "./dom.js";
import { draw } from "./draw.js";
import { hasControl, modelNamed } from "./models.js";
import { run } from "./running.js";
import { maskSelection, selectByKey } from "./selection.js";
import { rejectedText, tokensAt } from "./tokens.js";

const FRAME_MS = 110; // a small model is done in a blink, so its passes are slowed down to be seen
const LONGEST_SHOW_MS = 2500; // frames are skipped rather than take longer than this

export class Reply {
  // history.js describes `record`. `makeRequest` is a function, because the settings and the earlier replies may have
  // changed by the time that the reply is asked for again.
  constructor(record, makeRequest, { canRegenerate }) {
    this.record = record;
    this.makeRequest = makeRequest;
    this.shownIndex = -1; // of the frame on screen
    this.isReceiving = false;
    this.element = byId("reply-template").content.firstElementChild.cloneNode(true);

    const model = modelNamed(record.model);
    this.part("h2").textContent = model ? `${model.name} · ${model.recipe}` : record.model;
    this.part(".regenerate").hidden = !model || !canRegenerate;
    this.part(".rewrite").hidden = !model || !hasControl(model, "infill");

    this.part(".replay input").oninput = (event) => this.show(event.target.valueAsNumber);
    this.part(".text").onkeydown = (event) => this.onKey(event);
    this.part(".regenerate").onclick = () => run([this]);
    this.part(".rewrite").onmousedown = (event) => event.preventDefault(); // or the click would clear the selection
    this.part(".rewrite").onclick = () => this.rewriteSelection();
    this.show(this.lastIndex);
  }

  part(selector) {
    return this.element.querySelector(selector);
  }

  get lastIndex() {
    return this.record.frames.length - 1;
  }

  get isAtEnd() {
    return this.shownIndex >= this.lastIndex;
  }

  onKey(event) {
    const button = this.part(".rewrite");
    if (event.key === "Enter" && !button.hidden) {
      button.click(); // which does nothing while the button is disabled
    } else {
      selectByKey(this.part(".text"), event);
    }
  }

  rewriteSelection() {
    const tokens = tokensAt(this.record.frames, this.lastIndex);
    const template = this.isAtEnd ? maskSelection(this.part(".text"), tokens) : null;
    if (template) {
      run([this], { template, closed: Boolean(this.record.ended) });
    } else {
      this.part(".note").textContent = "Select some words of the finished reply first, outside any calculator call.";
    }
  }

  // Shows the reply as it stood after frames[index].
  show(index) {
    const { frames, lead, trail, error } = this.record;
    const totalPasses = frames.at(-1)?.passes ?? 0;
    this.shownIndex = index;
    draw(this.part(".text"), {
      lead: lead ?? "",
      tokens: tokensAt(frames, index),
      rejected: this.isAtEnd ? "" : rejectedText(frames[index]),
      trail: trail ?? "",
      totalPasses,
    });

    this.part(".replay").hidden = frames.length < 2;
    this.part(".replay input").max = Math.max(0, this.lastIndex);
    this.part(".replay input").value = index;
    this.part(".replay output").textContent = `pass ${frames[index]?.passes ?? 0} of ${totalPasses}`;

    this.part(".note").textContent = describeOutcome(this.record, this.isAtEnd);
    this.part(".note").classList.toggle("error", Boolean(error));
    this.part(".stats").textContent = describeCost(this.record);
  }

  // Replaces the reply with the answer to `request`. If that is refused, the old text stays.
  // Frames are received as fast as they come, and shown at a pace of their own. `onShow` is called at that pace.
  async stream(request, signal, onShow) {
    this.element.ariaBusy = "true";
    this.record.error = null;
    this.record.stopped = false;
    this.isReceiving = true;
    await Promise.all([this.receive(request, signal), this.animate(signal, onShow)]);
    this.show(this.lastIndex);
    this.element.ariaBusy = "false";
  }

  async receive(request, signal) {
    const record = this.record;
    try {
      for await (const event of generate(request, signal)) {
        if (event.changes) {
          record.frames.push(event);
        } else {
          this.startOver(event);
        }
      }
      recordEnding(record, request);
    } catch (error) {
      if (signal.aborted) {
        record.stopped = true;
        record.ended = false;
      } else {
        record.error = error.message;
      }
    }
    this.isReceiving = false;
  }

  // The server has accepted the request, so the old text can go.
  startOver({ seed, dropped }) {
    Object.assign(this.record, { seed, dropped, frames: [], cut: false });
    this.shownIndex = -1;
  }

  async animate(signal, onShow) {
    const skipsMotion = matchMedia("(prefers-reduced-motion: reduce)").matches;
    const deadline = performance.now() + LONGEST_SHOW_MS;
    while (this.isReceiving || (!this.isAtEnd && !signal.aborted)) {
      if (!this.isAtEnd) this.show(skipsMotion ? this.lastIndex : this.nextIndex(deadline));
      onShow();
      await new Promise((resolve) => setTimeout(resolve, FRAME_MS));
    }
  }

  // The frame to show next, so as to reach the last one by the deadline.
  nextIndex(deadline) {
    const framesLeft = this.lastIndex - this.shownIndex;
    const msLeft = Math.max(1, deadline - performance.now());
    const stride = Math.ceil((framesLeft * FRAME_MS) / msLeft);
    return Math.min(this.lastIndex, this.shownIndex + stride);
  }
}

function recordEnding(record, request) {
  const finish = record.frames.at(-1)?.finish;
  if (!finish) throw new Error("The server broke off.");
  const hasFixedLength = Boolean(request.length || request.template);
  record.cut = finish === "length" && !hasFixedLength;
  if (request.template) {
    record.ended = request.closed;
  } else {
    record.ended = !record.cut && request.suffix === undefined;
  }
}

function describeOutcome({ error, stopped, cut, dropped }, isAtEnd) {
  const notes = [];
  if (error) notes.push(error);
  if (stopped) notes.push("Stopped.");
  if (cut && isAtEnd) notes.push("Cut off at the limit of tokens.");
  if (dropped > 0) notes.push(`The oldest ${dropped} messages no longer fit the model's context, and were left out.`);
  return notes.join(" ");
}

// These are the server's timings: they leave out the queue, and the slowed-down showing.
function describeCost({ frames, seed }) {
  const firstWithText = frames.find((frame) => frame.written);
  if (!firstWithText) return "";
  const { written, passes, seconds } = frames.at(-1);
  const parts = [
    `${written} tokens in ${passes} forward ${passes === 1 ? "pass" : "passes"}`,
    `first text ${Math.round(1000 * firstWithText.seconds)} ms`,
    `${Math.round(written / seconds)} tokens/s`,
    `seed ${seed}`,
  ];
  return parts.join(" · ");
}
