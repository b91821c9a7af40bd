// One turn on the page: a slot's current question, the box in which it is edited, and a card for each reply.

import { Card } from "./card.js";
import { copyOnClick, focusMessageBox, fromTemplate, isPlainEnter, onSingleClick, setChildren } from "./dom.js";
import { tabMemory } from "./memory.js";
import { chatModels, requireValidSettings } from "./settings.js";
import { hasCalculatorCall } from "./tokens.js";
import { replyJob } from "./transcript.js";
import { VersionPicker } from "./versions.js";
import { describeRace, isRace, winnerOf } from "./wording.js";
import { write } from "./writing.js";

// Adds the text to the slot as a question, and has the chosen models answer it. If the server refuses, the chat is
// left as it was, and the reason is returned.
export async function ask(chat, slot, text) {
  const models = chatModels();
  const question = chat.addQuestion(slot, text, models.length);
  const slots = chat.replySlots(question);
  const jobs = models.map((model, column) => ({ slot: slots[column], ...replyJob(chat, question, model) }));
  const { refusal } = await write(jobs);
  if (refusal) chat.removeQuestion(question);
  return refusal;
}

export class Turn {
  constructor(chat, slot) {
    this.chat = chat;
    this.slot = slot;
    this.question = null;
    this.cards = [];
    this.draftName = `edit ${slot.key}`; // in tabMemory: the editor's text, or null while it is closed

    this.element = fromTemplate("turn-template");
    this.versions = new VersionPicker(slot);
    this.part(".asked .buttons").prepend(this.versions.element);
    this.part(".edit").onclick = () => this.openEditor(this.question.text, "");
    this.part(".cancel").onclick = () => this.closeEditor();
    this.part(".remove").onclick = () => this.remove();
    this.part(".editor textarea").onkeydown = (event) => this.onEditorKey(event);
    this.part(".editor textarea").oninput = (event) => tabMemory.set(this.draftName, event.target.value);
    onSingleClick(this.part(".resend"), () => this.resend());
    copyOnClick(this.part(".asked .copy"), () => this.question.text);
    this.showEditor(tabMemory.get(this.draftName));
  }

  part(selector) {
    return this.element.querySelector(selector);
  }

  get writers() {
    return this.cards.map((card) => card.writer).filter(Boolean);
  }

  // Whether two replies stand one above the other, as they do on a phone.
  get isStacked() {
    return this.cards.length === 2 && this.cards[0].element.offsetTop < this.cards[1].element.offsetTop;
  }

  update() {
    const question = this.slot.current;
    const slots = this.chat.replySlots(question).filter((slot) => slot.current); // they are added just after it
    if (question !== this.question || slots.length !== this.cards.length) {
      this.question = question;
      this.cards = slots.map((slot) => new Card(slot, (model) => replyJob(this.chat, question, model)));
      this.part(".question").textContent = question.text;
      setChildren(this.part(".replies"), this.cards.map((card) => card.element));
    }
    this.versions.update();
    this.cards.forEach((card) => card.update());

    const replies = this.cards.map((card) => card.reply);
    const winner = winnerOf(replies);
    const isBusy = this.writers.length > 0;
    for (const card of this.cards) {
      card.part(".first").hidden = card.reply !== winner || Boolean(card.writer);
    }
    const { verdict, terms } = describeRace(isBusy ? [] : replies);
    this.part(".race").textContent = verdict;
    this.part(".race-terms").textContent = terms;
    this.element.classList.toggle("racing", isBusy && isRace(replies));
    this.part(".about-calls").hidden = isBusy || !replies.some((reply) => hasCalculatorCall(reply.frames));

    // Only a turn that holds nothing but its question can be removed, so that no reply is lost by a slip.
    const isAnswered = slots.some((slot) => slot.versions.some((reply) => reply.frames.length > 0));
    this.part(".remove").hidden = isBusy || isAnswered || Boolean(this.chat.slotAfter(question).current);
  }

  remove() {
    this.chat.removeQuestion(this.question);
    focusMessageBox();
  }

  openEditor(text, problem) {
    tabMemory.set(this.draftName, text);
    this.showEditor(text);
    this.part(".editor .error").textContent = problem;
    this.part(".editor textarea").focus();
  }

  closeEditor() {
    tabMemory.set(this.draftName, null);
    this.showEditor(null);
    this.part(".edit").focus();
  }

  // With null, it shows the question instead.
  showEditor(text) {
    this.part(".asked").hidden = text !== null;
    this.part(".editor").hidden = text === null;
    this.part(".editor textarea").value = text ?? "";
  }

  onEditorKey(event) {
    if (event.key === "Escape") {
      event.stopPropagation(); // or it would also stop the reply
      this.closeEditor();
    } else if (isPlainEnter(event)) {
      event.preventDefault();
      this.resend();
    }
  }

  // The old question stays as an earlier version, with all the turns that followed it.
  async resend() {
    const text = this.part(".editor textarea").value.trim();
    if (!text || !requireValidSettings()) return;
    this.closeEditor();
    const refusal = await ask(this.chat, this.slot, text);
    if (refusal) this.openEditor(text, refusal);
  }
}
