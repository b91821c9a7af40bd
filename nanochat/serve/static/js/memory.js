// The small things that the browser remembers. Each has an item of its own, so that two tabs which change different
// ones do not undo each other. Chats are in store.js.

const PREFIX = "nanochat-diffusion/";

class Memory {
  constructor(storage) {
    this.storage = storage;
  }

  // Null if there is no such value.
  get(name) {
    return JSON.parse(this.storage.getItem(PREFIX + name));
  }

  set(name, value) {
    try {
      this.storage.setItem(PREFIX + name, JSON.stringify(value));
    } catch (error) {
      if (error.name !== "QuotaExceededError") throw error; // the value is still in its field, and the page goes on
    }
  }
}

export const lastingMemory = new Memory(localStorage); // the settings
export const tabMemory = new Memory(sessionStorage); // drafts and the API key, which outlive a reload but not the tab
