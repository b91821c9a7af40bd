// The card that shows a slot's current reply: as tokens, which can be replayed and rewritten, or as Markdown.

import { Refusal, renderMarkdown } from "./api.js";
import { copyOnClick, fromTemplate, onSingleClick } from "./dom.js";
import { drawTokens } from "./draw.js";
import { hasControl, modelNamed } from "./models.js";
import { maskSelection, selectByKey } from "./selection.js";
import { requireValidSettings } from "./settings.js";
import { committedText, tokensAt } from "./tokens.js";
import { VersionPicker } from "./versions.js";
import { describeCost, describeOutcome, describeProgress, describeTime } from "./wording.js";
import { write, writerOf } from "./writing.js";

const NEAR_VIEW = { scrollMargin: "100%" }; // within a screen's height of being seen

const htmlOfReplies = new WeakMap(); // null for one that has no formatting, or whose HTML is on its way

export class Card {
  // `makeJob(model, reply)` returns the {request, fields} that ask for the reply again, with the settings of that time.
  constructor(slot, makeJob) {
    this.slot = slot;
    this.makeJob = makeJob;
    this.reply = null;
    this.drawnIndex = null; // of the frame whose tokens are on screen
    this.replayIndex = null; // where the user has put the slider, or null for the end
    this.wantsTokens = false;
    this.isNearView = false; // only then is the server asked to format the reply
    this.hint = ""; // why the user's last action did nothing

    this.element = fromTemplate("reply-template");
    this.versions = new VersionPicker(slot);
    this.part(".buttons").prepend(this.versions.element);
    this.part(".replay input").oninput = (event) => this.replay(event.target.valueAsNumber);
    this.part(".text").onkeydown = (event) => this.onKey(event);
    this.part(".view").onclick = () => this.toggleView();
    this.part(".rewrite").onmousedown = (event) => event.preventDefault(); // or the click would clear the selection
    onSingleClick(this.part(".rewrite"), () => this.rewriteSelection());
    onSingleClick(this.part(".regenerate"), () => this.writeAgain({}));
    copyOnClick(this.part(".copy"), () => this.wholeText);
    new IntersectionObserver((entries) => this.onScrolled(entries.at(-1)), NEAR_VIEW).observe(this.element);
  }

  part(selector) {
    return this.element.querySelector(selector);
  }

  get writer() {
    return writerOf(this.reply);
  }

  get wholeText() {
    const { lead, frames, trail } = this.reply;
    return (lead ?? "") + committedText(frames) + (trail ?? "");
  }

  // Drawing

  update() {
    if (!this.slot.current) return; // its chat was deleted while the server was answering
    if (this.reply !== this.slot.current) this.startShowing(this.slot.current);
    const { reply, writer } = this;
    const lastIndex = reply.frames.length - 1;
    const index = writer?.shownIndex ?? this.replayIndex ?? lastIndex;
    if (index !== this.drawnIndex) drawTokens(this.part(".text"), reply, index); // which would clear a selection
    this.drawnIndex = index;
    if (writer) this.part(".text").scrollTop = this.part(".text").scrollHeight; // a race on a phone limits its height

    const model = modelNamed(reply.model);
    this.element.ariaBusy = String(Boolean(writer));
    this.part("h2").textContent = model ? `${model.name} · ${model.recipe}` : reply.model;
    this.part(".time").textContent = describeTime(reply.frames[index]);
    this.part(".note").textContent = writer ? "" : this.hint || describeOutcome(reply);
    this.part(".note").classList.toggle("error", Boolean(reply.error || this.hint));
    this.part(".stats").textContent = writer ? describeProgress(writer) : describeCost(reply);
    this.updateView();
    this.updateSlider(index, lastIndex);
    this.updateButtons(model);
  }

  startShowing(reply) {
    this.reply = reply;
    this.drawnIndex = null;
    this.replayIndex = null;
    this.hint = "";
    this.part(".formatted").replaceChildren();
  }

  updateView() {
    const isFinishedAnswer = !this.writer && this.reply.frames.at(-1)?.finish && !this.reply.lead && !this.reply.trail;
    if (isFinishedAnswer && this.isNearView && !htmlOfReplies.has(this.reply)) this.fetchHtml(this.reply);
    const html = htmlOfReplies.get(this.reply);
    const formatted = this.part(".formatted");
    // This is the page's only HTML from outside. The server has escaped all of the model's text in it.
    if (html && !formatted.hasChildNodes()) formatted.innerHTML = html;
    const tokensHadFocus = document.activeElement === this.part(".text");
    formatted.hidden = !html || this.wantsTokens || this.replayIndex !== null;
    this.part(".text").hidden = !formatted.hidden;
    this.part(".view").hidden = !html;
    this.part(".view").textContent = formatted.hidden ? "Formatted" : "Tokens";
    if (tokensHadFocus && !formatted.hidden) this.part(".view").focus();
  }

  // Without the server the reply stays as tokens, until a later update asks again.
  async fetchHtml(reply) {
    htmlOfReplies.set(reply, null);
    try {
      htmlOfReplies.set(reply, await renderMarkdown(committedText(reply.frames)));
    } catch (error) {
      if (!(error instanceof Refusal)) htmlOfReplies.delete(reply);
      return;
    }
    this.update();
  }

  updateSlider(index, lastIndex) {
    const frames = this.reply.frames;
    this.part(".replay").hidden = !this.writer && frames.length < 2;
    this.part(".replay input").max = Math.max(0, lastIndex);
    this.part(".replay input").value = Math.max(0, index);
    this.part(".replay output").textContent = `pass ${frames[index]?.passes ?? 0} of ${frames.at(-1)?.passes ?? 0}`;
  }

  updateButtons(model) {
    this.versions.update();
    const hasText = Boolean(this.writer) || this.reply.frames.length > 0;
    this.part(".copy").hidden = !hasText;
    this.part(".rewrite").hidden = !hasText || !model || !hasControl(model, "infill");
    this.part(".regenerate").hidden = !model;
    this.part(".regenerate").textContent = this.reply.error ? "Retry" : "Regenerate";
    this.part(".regenerate").classList.toggle("primary", Boolean(this.reply.error));
    for (const button of [this.part(".rewrite"), this.part(".regenerate")]) {
      button.ariaDisabled = String(Boolean(this.writer));
    }
  }

  // What the user does

  onScrolled({ isIntersecting }) {
    this.isNearView = isIntersecting;
    if (isIntersecting) this.update();
  }

  replay(index) {
    this.writer?.hurry();
    this.replayIndex = index < this.reply.frames.length - 1 && !this.writer ? index : null;
    this.wantsTokens = true;
    this.update();
  }

  toggleView() {
    this.wantsTokens = this.part(".text").hidden;
    this.replayIndex = null;
    this.update();
  }

  onKey(event) {
    if (event.key !== "Enter") {
      selectByKey(this.part(".text"), event);
    } else if (this.writer) {
      this.writer.hurry();
    } else if (!this.part(".rewrite").hidden) {
      this.rewriteSelection();
    }
  }

  rewriteSelection() {
    const tokens = tokensAt(this.reply.frames, this.reply.frames.length - 1);
    const template = this.replayIndex === null ? maskSelection(this.part(".text"), tokens) : null;
    this.wantsTokens = true;
    if (template) {
      this.writeAgain({ template, closed: Boolean(this.reply.ended) });
      return;
    }
    this.replayIndex = null;
    this.hint = "Select the words to rewrite first, outside any calculator call.";
    this.update();
    this.part(".text").focus();
  }

  // The reply that there is stays as an earlier version, unless it is a failure with nothing in it.
  async writeAgain(extras) {
    if (!requireValidSettings()) return;
    const earlier = this.reply;
    const { request, fields } = this.makeJob(modelNamed(earlier.model), earlier);
    const writing = write([{ slot: this.slot, request: { ...request, ...extras }, fields }]);
    const wasFailure = earlier.error && earlier.frames.length === 0;
    if (wasFailure) this.slot.remove(earlier);

    const { replies, refusal } = await writing;
    if (!refusal || wasFailure) return;
    this.slot.remove(replies[0]);
    this.hint = refusal;
    this.update();
  }
}
