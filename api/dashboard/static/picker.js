// Lets the visitor choose the charts, and remembers the choice for each run.

import { byId, element, empty } from "./dom.js";
import { forGood } from "./storage.js";
import { defaultTitles } from "./topics.js";

const key = (runId) => `traind.charts.${runId}`;

export function chosenTitles(runId, topics) {
  return JSON.parse(forGood.getItem(key(runId))) ?? defaultTitles(topics);
}

export function openPicker(runId, topics, onChange) {
  const chosen = new Set(chosenTitles(runId, topics));
  const choices = [...topics].map(([title, names]) => {
    const box = element("input", { type: "checkbox", checked: chosen.has(title) });
    box.onchange = () => {
      if (box.checked) chosen.add(title);
      else chosen.delete(title);
      forGood.setItem(key(runId), JSON.stringify([...chosen]));
      onChange();
    };
    return element(
      "label",
      box,
      element("span", title, " ", element("span.note", names.join(", "))),
    );
  });
  const filter = byId("picker-filter");
  filter.value = "";
  filter.oninput = () => {
    const wanted = filter.value.toLowerCase();
    const found = choices.filter((choice) => choice.textContent.toLowerCase().includes(wanted));
    byId("picker-list").replaceChildren(...(found.length ? found : [empty("No such metric.")]));
  };
  filter.oninput();
  byId("picker").showModal();
}
