// The chats. Each is a tree of questions, in which an edit starts a branch, and each question has one or two replies.
//
// Users have these records stored and in backups, so a change to them needs a migration. Each has an id, a chatId and
// a kind:
//
//   chat       {title, system, updated}. Its id is the chatId.
//   question   {slot, created, text, columns}: a version of a question, with so many replies side by side
//   choice     {chosen, previous}: which of a slot's versions is shown
//   reply      {slot, created} and:
//     model      the model's name
//     lead       the text that the reply continues, if it does
//     trail      the text that follows it, if it fills a gap
//     frames     what the server sent for each pass: see PageFrame in page_api.py
//     seed       that it was sampled with
//     dropped    how many of the oldest messages did not fit the model's context
//     error      why it failed
//     stopped    whether the user stopped it
//     cut        whether it reached the limit of tokens
//     ended      whether an end token follows it, which a rewrite must then show the model
//     race       an id that two replies share if they were written side by side
//     slowdown   how many times slower than it ran it was first shown

import { announce } from "./events.js";
import { newId, Records, Slot } from "./slot.js";
import * as store from "./store.js";

const TITLE_CHARS = 60;

export class Chat extends Records {
  constructor(id) {
    super();
    this.id = id;
  }

  // Undefined until the first question. An empty chat is neither stored nor listed.
  get info() {
    return this.records.get(this.id);
  }

  // What is in memory is never older than what is stored, so it stays.
  async load() {
    for (const record of await store.read("chatId", this.id)) {
      if (!this.records.has(record.id)) this.remember(record);
    }
  }

  // Resolves to whether they were stored.
  put(records) {
    records.forEach((record) => (record.chatId = this.id));
    const stored = store.save(records);
    super.put(records);
    return stored;
  }

  remove(records) {
    store.remove(records);
    super.remove(records);
  }

  change(fields) {
    this.put([{ ...this.info, ...fields, kind: "chat", id: this.id }]);
  }

  async delete() {
    await this.load();
    this.remove([...this.records.values()]);
  }

  // The slot for the question after this one, or with none for the first.
  slotAfter(question) {
    return new Slot(this, `after ${question?.id ?? this.id}`);
  }

  replySlots(question) {
    return Array.from({ length: question.columns }, (_, column) => new Slot(this, `reply ${column} to ${question.id}`));
  }

  // The questions of the branch that is shown, in order.
  get questions() {
    const questions = [];
    let question = this.slotAfter(null).current;
    while (question) {
      questions.push(question);
      question = this.slotAfter(question).current;
    }
    return questions;
  }

  // The names of the models that the last question was put to.
  get modelNames() {
    const question = this.questions.at(-1);
    const replies = question ? this.replySlots(question).map((slot) => slot.current) : [];
    return replies.filter(Boolean).map((reply) => reply.model); // they are added just after it
  }

  addQuestion(slot, text, columns) {
    this.change({ title: this.info?.title ?? titleFrom(text), updated: Date.now() });
    return slot.add({ kind: "question", text, columns });
  }

  // With its replies. One that has been followed up, as another tab may just have done, stays.
  removeQuestion(question) {
    if (this.slotAfter(question).current) return;
    const replySlots = this.replySlots(question);
    new Slot(this, question.slot).remove(question);
    for (const slot of replySlots) {
      slot.versions.forEach((reply) => slot.remove(reply));
    }
    if (this.questions.length === 0) this.remove([...this.records.values()]);
  }
}

export function titleFrom(text) {
  return [...text.replace(/\s+/g, " ")].slice(0, TITLE_CHARS).join("");
}

// Of a chat that has not been opened, only the info is in memory.
const chats = new Map();

export function chatWithId(id) {
  if (!chats.has(id)) chats.set(id, new Chat(id));
  return chats.get(id);
}

export function newChat() {
  return chatWithId(newId());
}

// The one that was last added to comes first.
export function listedChats() {
  const listed = [...chats.values()].filter((chat) => chat.info);
  return listed.sort((a, b) => b.info.updated - a.info.updated);
}

// Records of any chats, which are added only if all can be stored. Returns whether they were.
export async function addRecords(records) {
  const areStored = await store.saveOrGiveUp(records);
  if (areStored) takeOver({ saved: records, removed: [] });
  return areStored;
}

function takeOver({ saved, removed }) {
  saved.forEach((record) => chatWithId(record.chatId).remember(record));
  removed.forEach((record) => chatWithId(record.chatId).forget(record));
  announce("records");
}

store.onChangeInOtherTab(takeOver);
takeOver({ saved: await store.read("kind", "chat"), removed: [] });
