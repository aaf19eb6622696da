// The buttons that steer the run, and the following of each command to its end.

import { read, Refusal, request, sleep } from "./api.js";
import { ask, notify } from "./dialogs.js";
import { byId } from "./dom.js";
import { count } from "./format.js";
import { takesCommands } from "./health.js";
import { askForToken, token } from "./token.js";

const POLL_MILLISECONDS = 1000;
let scale = 1;

export async function command(name, method, path, body) {
  if (!token() && !(await askForToken())) return;
  const notice = notify(`${name}…`);
  try {
    const json = body && {
      body: JSON.stringify(body),
      headers: { "Content-Type": "application/json" },
    };
    let record = await (await request(path, { method, ...json })).json();
    while (record.state === "pending") {
      await sleep(POLL_MILLISECONDS);
      record = await read(`commands/${record.id}`);
    }
    if (record.state === "failed") notice.fail(`${name} failed: ${record.error}`);
    else
      notice.succeed(`${name}: done${record.step == null ? "" : ` at step ${count(record.step)}`}`);
  } catch (error) {
    if (error.wantsToken) {
      notice.dismiss();
      if (await askForToken({ wasRefused: true })) await command(name, method, path, body);
    } else if (error instanceof Refusal) {
      notice.fail(`${name} failed: ${error.message}`);
    } else {
      notice.fail(`${name}: the daemon did not answer, and may or may not have done it`);
    }
  }
}

async function scaleLearningRate() {
  const given = await ask({
    title: "Scale the learning rate",
    text: "The schedule is multiplied by this from now on. It replaces any earlier scale.",
    action: "Apply",
    field: { type: "number", ariaLabel: "Scale", min: 0, step: "any", value: scale },
  });
  if (given) await command("Scale LR", "PUT", "lr", { scale: Number(given) });
}

async function stop() {
  const text = "It takes a checkpoint and the daemon exits. This page cannot start it again.";
  if (await ask({ title: "Stop the run?", text, action: "Stop", isDangerous: true })) {
    // The daemon exits when this is done, so there would be nobody left to poll.
    await command("Stop", "POST", "stop?wait=3600");
  }
}

export function bindCommands() {
  byId("pause").onclick = () => command("Pause", "POST", "pause");
  byId("release").onclick = () => command("Free device", "POST", "pause", { release: true });
  byId("resume").onclick = () => command("Resume", "POST", "resume");
  byId("checkpoint").onclick = () => command("Checkpoint", "POST", "checkpoints");
  byId("evaluate").onclick = () => command("Evaluate", "POST", "evaluate");
  byId("scale").onclick = scaleLearningRate;
  byId("stop").onclick = stop;
}

/** `status` is null while the daemon is out of reach. */
export function showCommands(status) {
  byId("commands").disabled = byId("checkpoints").disabled = !status || !takesCommands(status);
  if (!status) return;
  const isPaused = status.state === "paused";
  byId("pause").hidden = isPaused;
  byId("resume").hidden = !isPaused;
  byId("release").disabled = isPaused && !status.workers.length;
  scale = status.lr_scale;
}
