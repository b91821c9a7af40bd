// One reply's card: it streams in, can be replayed, and offers to be rewritten.

import { generate } from "./api.js";
import { draw, maskSelection, plainText, selectByKey, tokensAt } from "./text.js";

const FRAME_MS = 110; // a small model is done in a blink, so its passes are slowed down to be seen
const LONGEST_SHOW_MS = 2500;

// `data` is what is stored: {model, lead, frames, seed, dropped, error, stopped, cut, ended}.
export function replyText(data) {
  return plainText(tokensAt(data.frames, data.frames.length));
}

export class Reply {
  constructor(data, model, { regenerate, rewrite }) {
    this.data = data;
    this.model = model;
    this.element = document.getElementById("reply-template").content.firstElementChild.cloneNode(true);
    this.part = (selector) => this.element.querySelector(selector);
    this.part("h2").textContent = model ? `${model.name} · ${model.recipe}` : data.model;
    this.part("input").oninput = (event) => this.show(event.target.valueAsNumber);
    this.part(".text").onkeydown = (event) => {
      if (event.key === "Enter" && !this.part(".rewrite").hidden) this.part(".rewrite").click();
      else selectByKey(this.part(".text"), event);
    };
    this.part(".regenerate").hidden = !regenerate || !model;
    this.part(".regenerate").onclick = regenerate;
    this.part(".rewrite").hidden = !model?.controls.includes("infill");
    this.part(".rewrite").onmousedown = (event) => event.preventDefault(); // keeps the selection
    this.part(".rewrite").onclick = () => {
      const template = this.step === this.last && maskSelection(this.part(".text"), tokensAt(data.frames, this.last));
      if (template) rewrite(template);
      else this.part(".note").textContent = "Select some words of the finished reply first, outside any calculator call.";
    };
    this.show(this.last);
  }

  get last() {
    return this.data.frames.length - 1;
  }

  show(step) {
    const { frames, lead, error, dropped, stopped, seed, cut } = this.data;
    this.step = step;
    const struck = step < this.last && frames[step]?.struck;
    draw(this.part(".text"), lead ?? "", tokensAt(frames, step), frames.at(-1)?.passes, struck);
    Object.assign(this.part("input"), { max: Math.max(0, this.last), value: step });
    this.part(".replay").hidden = this.last < 1;
    this.part("output").textContent = `pass ${frames[step]?.passes ?? 0} of ${frames.at(-1)?.passes ?? 0}`;
    const notes = [
      error,
      stopped && "Stopped.",
      cut && step === this.last && "Cut off at the limit of tokens.",
      dropped > 0 && `The oldest ${dropped} messages no longer fit the model's context, and were left out.`,
    ];
    this.part(".note").textContent = notes.filter(Boolean).join(" ");
    this.part(".note").classList.toggle("error", Boolean(error));
    // These are the server's timings: they leave out the queue, and the slowed-down showing.
    const [first, end] = [frames.find((frame) => frame.written), frames.at(-1)];
    const rate = first && Math.round(end.written / end.seconds);
    this.part(".stats").textContent = first
      ? `${end.written} tokens in ${end.passes} forward ${end.passes === 1 ? "pass" : "passes"} · first text ${Math.round(1000 * first.seconds)} ms · ${rate} tokens/s · seed ${seed}`
      : "";
  }

  // Replaces the reply with the answer to `request`. If that is refused, the old text stays.
  async run(request, signal, onShow) {
    const data = this.data;
    Object.assign(data, { error: null, stopped: false });
    this.element.ariaBusy = "true";
    let receiving = true;
    const showing = (async () => {
      const calm = matchMedia("(prefers-reduced-motion: reduce)").matches;
      const began = performance.now();
      while (receiving || (this.step < this.last && !signal.aborted)) {
        const left = LONGEST_SHOW_MS - (performance.now() - began);
        const stride = calm ? Infinity : Math.ceil(((this.last - this.step) * FRAME_MS) / Math.max(1, left));
        if (this.step < this.last) this.show(Math.min(this.last, this.step + stride));
        onShow();
        await new Promise((resolve) => setTimeout(resolve, FRAME_MS));
      }
    })();
    try {
      for await (const event of generate(request, signal)) {
        if (event.changes) data.frames.push(event);
        else {
          Object.assign(data, event, { frames: [], cut: false });
          this.step = -1;
        }
      }
      const finish = data.frames.at(-1)?.finish;
      if (!finish) throw new Error("The server broke off.");
      data.cut = finish === "length" && !request.length && !request.template;
      data.ended = request.template ? request.closed : !data.cut && request.suffix === undefined;
    } catch (error) {
      Object.assign(data, signal.aborted ? { stopped: true, ended: false } : { error: error.message });
    }
    receiving = false;
    await showing;
    this.show(this.last);
    this.element.ariaBusy = "false";
  }
}
