// The "‹ 2 / 3 ›" that steps through a slot's versions.

import { fromTemplate } from "./dom.js";

export class VersionPicker {
  constructor(slot) {
    this.slot = slot;
    this.element = fromTemplate("versions-template");
    this.element.querySelector(".earlier").onclick = () => this.step(-1);
    this.element.querySelector(".later").onclick = () => this.step(1);
  }

  step(direction) {
    const versions = this.slot.versions;
    const version = versions[versions.indexOf(this.slot.current) + direction];
    if (version) this.slot.choose(version);
  }

  update() {
    const versions = this.slot.versions;
    const number = versions.indexOf(this.slot.current) + 1;
    this.element.hidden = versions.length < 2;
    this.element.querySelector("span").textContent = `${number} / ${versions.length}`;
    this.element.querySelector(".earlier").ariaDisabled = String(number === 1);
    this.element.querySelector(".later").ariaDisabled = String(number === versions.length);
  }
}
