// The list of what has happened, newest first.

import { byId, element, empty, show, table } from "./dom.js";
import { count, moment } from "./format.js";

const LISTED = 200;

export function showEvents(events) {
  show(byId("events"), events.slice(-LISTED).reverse(), (newest) =>
    newest.length ? table(["Time", "Step", "Kind", "What"], newest.map(row)) : empty("None yet."),
  );
}

function row({ time, step, kind, message }) {
  return [
    moment(time),
    step == null ? "–" : count(step),
    [element(`i.mark.${kind}`), kind],
    element("span.wraps", message),
  ];
}
