// Small helpers for the document.

export function byId(id) {
  return document.getElementById(id);
}

// A new element with these properties. Text goes in as `textContent`, and so is never read as HTML.
export function create(tag, properties = {}) {
  return Object.assign(document.createElement(tag), properties);
}

export function fromTemplate(id) {
  return byId(id).content.firstElementChild.cloneNode(true);
}

// Makes these the parent's children. Those that are in place already are not moved, which would cost them the focus.
export function setChildren(parent, children) {
  const wanted = new Set(children);
  for (const child of [...parent.children]) {
    if (!wanted.has(child)) child.remove();
  }
  for (const [index, child] of children.entries()) {
    if (parent.children[index] !== child) parent.insertBefore(child, parent.children[index] ?? null);
  }
}

// For a button whose action must not be repeated or undone by a double click's second half, as Stop would undo Send.
// It is switched off by `ariaDisabled` and not by `disabled`, which would cost it the focus.
export function onSingleClick(button, action) {
  button.onclick = (event) => {
    if (event.detail <= 1 && button.ariaDisabled !== "true") action();
  };
}

// Whether it is the Enter that sends. While an input method is composing, Enter chooses a word.
export function isPlainEnter(event) {
  return event.key === "Enter" && !event.shiftKey && !event.isComposing;
}

// Not on a touch screen, where the keyboard would come up and cover the replies.
export function focusMessageBox() {
  if (!matchMedia("(pointer: coarse)").matches) byId("message").focus();
}

// Returns the value of the button that closed the dialog, or "" for Esc.
export async function showDialog(dialog) {
  if (!dialog.open) {
    dialog.returnValue = "";
    dialog.showModal();
  }
  await new Promise((resolve) => dialog.addEventListener("close", resolve, { once: true }));
  return dialog.returnValue;
}

// It does without navigator.clipboard, which a page that another machine serves over plain HTTP does not have.
export function copyOnClick(button, getText) {
  button.onclick = () => {
    const carrier = create("textarea", { className: "unseen", value: getText(), readOnly: true });
    button.after(carrier);
    carrier.select();
    document.execCommand("copy");
    carrier.remove();
    button.focus();
    button.textContent = "Copied";
    setTimeout(() => (button.textContent = "Copy"), 1500);
  };
}

export function download(fileName, text) {
  const link = create("a", { href: URL.createObjectURL(new Blob([text])), download: fileName });
  link.click();
  URL.revokeObjectURL(link.href);
}
