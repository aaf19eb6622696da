// The checkpoints, each with its commands.

import { oneAtATime, read } from "./api.js";
import { command } from "./commands.js";
import { ask } from "./dialogs.js";
import { byId, element, empty, show, table } from "./dom.js";
import { bytes, count, isNotFinite, moment, number } from "./format.js";

const HEADINGS = ["Step", "Time", "Reason", "Loss", "Size", ""];

export const refreshCheckpoints = oneAtATime(async ({ best }) => {
  const answer = await read("checkpoints").catch(() => null); // the top of the page says why
  if (!answer) return;
  show(byId("checkpoints"), [answer.checkpoints, best], ([all]) =>
    all.length
      ? table(
          HEADINGS,
          all.map((one) => row(one, best)),
        )
      : empty("None yet."),
  );
});

function row(checkpoint, best) {
  const { id, step, created, reason, metrics, pinned, location, set_aside: isSetAside } = checkpoint;
  const loss = metrics["train/loss"];
  const bestAt = best
    .filter((entry) => entry.step === step && !isSetAside)
    .map((entry) => entry.metric);
  const pin = () =>
    command(
      pinned ? "Unpin" : "Pin",
      pinned ? "DELETE" : "PUT",
      `checkpoints/${encodeURIComponent(id)}/pin`,
    );
  return [
    [
      element("span", { title: `${id}\n${location}` }, count(step)),
      bestAt.length > 0 && element("span.tag", { title: bestAt.join(", ") }, "best"),
      pinned && element("span.tag", "pinned"),
      isSetAside && element("span.tag", { title: "A rollback left it behind." }, "set aside"),
    ],
    moment(created),
    reason,
    element(isNotFinite(loss) ? "span.not-finite" : "span", number(loss)),
    bytes(checkpoint.bytes),
    element(
      "div.row",
      element("button.small", { onclick: pin }, pinned ? "Unpin" : "Pin"),
      element("button.small", { onclick: () => rollBack(checkpoint) }, "Roll back"),
    ),
  ];
}

async function rollBack({ id, step }) {
  const isSure = await ask({
    title: `Roll back to step ${count(step)}?`,
    text: `Later checkpoints are deleted, and the steps after ${id} are trained again.`,
    action: "Roll back",
    isDangerous: true,
  });
  if (isSure) await command("Roll back", "POST", "rollback", { checkpoint: id });
}
