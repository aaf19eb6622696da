// What the user's code recorded with `traind.probes`, at the newest step or a chosen one.

import { isUnreachable, oneAtATime, read } from "./api.js";
import { byId, element, empty, show } from "./dom.js";
import { count, number, percent } from "./format.js";

const LISTED_COUNTS = 100;
let loaded = null;

/** After a rollback the same step may have other probes. */
export function forgetProbes() {
  loaded = null;
}

export const refreshProbes = oneAtATime(async () => {
  const steps = (await read("probes").catch(() => null))?.steps;
  if (!steps) return; // the top of the page says why
  byId("probe-card").hidden = !steps.length;
  if (!steps.length) return;
  const menu = byId("probe-step");
  const chosen = steps.find(({ step }) => String(step) === menu.value);
  show(menu, steps, () => [
    new Option("Newest", ""),
    ...steps
      .map(({ step, modes }) => new Option(`Step ${count(step)}: ${modes.join(", ")}`, step))
      .reverse(),
  ]);
  menu.value = chosen?.step ?? "";
  const wanted = chosen ?? steps.at(-1);
  if (JSON.stringify(wanted) === loaded) return;
  try {
    const { step, probes } = await read(`probes/${wanted.step}`);
    byId("probes").replaceChildren(
      ...Object.entries(probes).map((entry) => figure(step, ...entry)),
    );
    loaded = JSON.stringify(wanted);
  } catch (error) {
    if (isUnreachable(error)) return;
    byId("probes").replaceChildren(empty(`These probes could not be read: ${error.message}`));
    loaded = null;
  }
});

function figure(step, name, probe) {
  const caption = element("figcaption", name, " ", element("span.note", `step ${count(step)}`));
  return element("figure", caption, element("div.scroll", BODIES[probe.kind](probe, name)));
}

const BODIES = { image: media, video: media, text: texts, histogram, counts };

function media(probe, name) {
  return probe.media.map(({ media_type: type, base64 }) =>
    element("img", { src: `data:${type};base64,${base64}`, alt: name }),
  );
}

function texts(probe) {
  return probe.texts.map((text) => element("pre", text));
}

function histogram({ histogram: { edges, counts: bins, nonfinite: notFinite } }) {
  const highest = Math.max(1, ...bins);
  const bars = bins.map((size, index) => {
    const title = `${number(edges[index])} to ${number(edges[index + 1])}: ${count(size)}`;
    const bar = element("i", { title });
    bar.style.height = `${(100 * size) / highest}%`;
    return bar;
  });
  const ends = [edges[0], edges.at(-1)].map((edge) => element("span.note", number(edge)));
  return [
    element("div.histogram", bars),
    element("div.heading", ends),
    notFinite > 0 && element("p.not-finite", `${count(notFinite)} not finite`),
  ];
}

function counts(probe) {
  const commonest = Object.entries(probe.counts).sort(([, a], [, b]) => b - a);
  const rows = commonest.slice(0, LISTED_COUNTS).map(([label, size]) => {
    const share = element("span.note", percent(probe.shares[label]));
    return element("li", element("span", label), element("span", count(size)), share);
  });
  const rest = commonest.length - rows.length;
  return [element("ul.shares", rows), rest > 0 && empty(`and ${count(rest)} rarer ones`)];
}
