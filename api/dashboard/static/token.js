// The bearer token. It stays in this tab, and leaves the address bar at once.

import { ask } from "./dialogs.js";
import { forThisTab } from "./storage.js";

const KEY = "traind.token";
const SENDABLE = "[ -~]+";
let question = null;

export const token = () => forThisTab.getItem(KEY);

export function takeTokenFromAddress() {
  if (!location.hash.startsWith("#token=")) return;
  // A plus sign is common in tokens, and here it does not stand for a space.
  const given = new URLSearchParams(location.hash.slice(1).replaceAll("+", "%2B")).get("token");
  if (new RegExp(`^${SENDABLE}$`).test(given)) forThisTab.setItem(KEY, given);
  history.replaceState(null, "", location.pathname + location.search);
}

/** Resolves to whether one was given. Those who ask at the same time share one dialog. */
export function askForToken({ wasRefused = false } = {}) {
  question ??= ask({
    title: wasRefused ? "That token is wrong" : "Enter the token",
    text: "It is the text of the file “token” in the run directory, or of TRAIND_TOKEN.",
    action: "Use token",
    field: { type: "password", ariaLabel: "Token", autocomplete: "off", pattern: SENDABLE },
  }).then((given) => {
    question = null;
    if (given) forThisTab.setItem(KEY, given.trim());
    return Boolean(given);
  });
  return question;
}
