// A place in a chat for one question or one reply. Editing, Regenerate and Rewrite add versions to it.

import { announce } from "./events.js";

export function newId() {
  return crypto.getRandomValues(new BigUint64Array(1))[0].toString(36);
}

// Records by id, in memory alone. A `Chat` also stores them.
export class Records {
  constructor() {
    this.records = new Map();
    this.idsBySlot = new Map(); // so that finding a slot's versions takes no longer in a long chat
  }

  // These two change the memory and tell nobody.

  remember(record) {
    this.records.set(record.id, record);
    if (!record.slot) return;
    if (!this.idsBySlot.has(record.slot)) this.idsBySlot.set(record.slot, new Set());
    this.idsBySlot.get(record.slot).add(record.id);
  }

  forget({ id }) {
    this.idsBySlot.get(this.records.get(id)?.slot)?.delete(id);
    this.records.delete(id);
  }

  put(records) {
    records.forEach((record) => this.remember(record));
    announce("records");
  }

  remove(records) {
    records.forEach((record) => this.forget(record));
    announce("records");
  }
}

export class Slot {
  // `owner` has the records. `key` is the `slot` of each version, and the id of the record that says which is shown.
  constructor(owner, key) {
    this.owner = owner;
    this.key = key;
  }

  // The oldest comes first.
  get versions() {
    const ids = this.owner.idsBySlot.get(this.key) ?? [];
    const versions = [...ids].map((id) => this.owner.records.get(id));
    return versions.sort((a, b) => a.created - b.created);
  }

  // The version that is shown, and that the chat goes on from. If it was removed, the one before it is back.
  get current() {
    const records = this.owner.records;
    const choice = records.get(this.key);
    return records.get(choice?.chosen) ?? records.get(choice?.previous) ?? this.versions.at(-1);
  }

  // Returns the new version, which is now the current one.
  add(fields) {
    const version = { ...fields, id: newId(), slot: this.key, created: Date.now() };
    this.owner.put([version, this.choiceOf(version)]);
    return version;
  }

  choose(version) {
    this.owner.put([this.choiceOf(version)]);
  }

  choiceOf(version) {
    return { kind: "choice", id: this.key, chosen: version.id, previous: this.current?.id };
  }

  // After the version was changed in place. If its chat has been deleted meanwhile, it stays deleted.
  save(version) {
    if (this.owner.records.has(version.id)) this.owner.put([version]);
  }

  remove(version) {
    const wasTheLast = this.versions.length === 1;
    const choice = this.owner.records.get(this.key);
    this.owner.remove(wasTheLast && choice ? [version, choice] : [version]);
  }
}
