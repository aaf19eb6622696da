// Questions that need an answer, and notices that do not.

import { byId, element } from "./dom.js";

const NOTICE_MILLISECONDS = 5000;

/** Resolves to null if cancelled; else to the text of `field`, or to true if there is none. */
export function ask({ title, text, action, field, isDangerous = false }) {
  const input = field && element("input", { required: true, ...field });
  const cancel = element("button", { type: "button", onclick: () => dialog.close() }, "Cancel");
  const accept = element(`button.${isDangerous ? "danger" : "primary"}`, { value: "yes" }, action);
  const parts = [
    element("h2", title),
    element("p", text),
    input,
    element("div.row", cancel, accept),
  ];
  const dialog = element(
    "dialog",
    { ariaLabel: title },
    element("form", { method: "dialog" }, parts),
  );
  document.body.append(dialog);
  dialog.showModal();
  input?.select();
  return new Promise((resolve) => {
    dialog.onclose = () => {
      dialog.remove();
      resolve(dialog.returnValue === "yes" ? (input?.value ?? true) : null);
    };
  });
}

/** Shows `text` until one of the returned functions settles it. A failure stays until dismissed. */
export function notify(text) {
  const notice = element("div.notice", text);
  const dismiss = () => notice.remove();
  byId("notices").append(notice);
  return {
    dismiss,
    succeed(outcome) {
      notice.dataset.tone = "good";
      notice.replaceChildren(outcome);
      setTimeout(dismiss, NOTICE_MILLISECONDS);
    },
    fail(cause) {
      notice.dataset.tone = "bad";
      notice.replaceChildren(cause, element("button.small", { onclick: dismiss }, "Dismiss"));
    },
  };
}
