// Whether a number in a field is allowed, said beside the field and in its label's words.

import { create } from "./dom.js";

// "" if there is none. A field that is hidden is not sent, and so has none.
export function problemWith(field) {
  const label = field.closest("label");
  if (label.hidden || field.validity.valid) return "";
  const kind = field.step === "any" ? "a number" : "a whole number";
  const [low, high] = [field.min, field.max].map((limit) => Number(limit).toLocaleString("en"));
  const reason = field.validity.rangeOverflow && field.dataset.reason ? `, ${field.dataset.reason}` : "";
  return `${nameOf(field)} must be ${kind} from ${low} to ${high}${reason}.`;
}

export function nameOf(field) {
  return field.closest("label").firstChild.textContent.trim();
}

export function showProblem(field) {
  const problem = problemWith(field);
  const label = field.closest("label");
  label.querySelector(".error")?.remove();
  field.ariaInvalid = String(Boolean(problem));
  if (!problem) return;
  field.after(create("small", { className: "error", textContent: problem }));
  if (document.activeElement === field) label.scrollIntoView({ block: "nearest" });
}
