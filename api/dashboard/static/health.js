// Decides what the top of the page says: a tone, a title and one sentence.

import { count, duration, isNotFinite } from "./format.js";

const RECENT_ERROR_SECONDS = 300;
const LEAST_STALL_SECONDS = 60;
const ENDINGS = {
  finished: ["good", "Finished", "Training is complete."],
  stopped: ["idle", "Stopped", "It was stopped on request. The same command resumes it."],
  preempted: ["warn", "Preempted", "The same command resumes it."],
  failed: ["bad", "Failed", "The last error says why."],
};
const PHASES = {
  starting: ["busy", "Starting", "The ranks are building the model and the data."],
  paused: ["idle", "Paused", "No step is taken until the run resumes."],
  recovering: ["warn", "Recovering", "The ranks are starting again from the newest snapshot."],
  draining: ["warn", "Draining", "The run is saving its state, and will then exit."],
};

export const takesCommands = (status) => !(status.state in ENDINGS) && status.state !== "draining";

export function disconnected(status, wantsToken) {
  if (wantsToken) return ["warn", "Token needed", "This daemon shows nothing without its token."];
  if (!status) return ["bad", "Disconnected", "The daemon does not answer. Trying again."];
  const lastSeen = `It was last seen ${status.state} at step ${count(status.step)}.`;
  return ENDINGS[status.state] ?? ["bad", "Disconnected", `${lastSeen} Trying again.`];
}

/** `quietSeconds` have passed since the step last changed, and `errorSeconds` since the error. */
export function connected(status, quietSeconds, errorSeconds) {
  if (status.state !== "running") return ENDINGS[status.state] ?? PHASES[status.state];
  const [tone, sentence] = trouble(status, quietSeconds, errorSeconds) ?? ["good", "Healthy."];
  return [tone, "Running", sentence];
}

function trouble({ metrics, last_error: error, throughput }, quietSeconds, errorSeconds) {
  const cannotWrite = ["storage", "checkpoint"].includes(error?.kind);
  if (cannotWrite) return ["bad", "Writing to the store fails."];
  const broken = Object.entries(metrics).filter(([, value]) => isNotFinite(value));
  if (broken.length) {
    const others = broken.length > 1 ? `, and ${broken.length - 1} more not finite` : "";
    return ["bad", `${broken[0].join(" is ")}${others}.`];
  }
  const stepSeconds = throughput ? 1 / throughput.steps_per_second : 0;
  if (quietSeconds > Math.max(LEAST_STALL_SECONDS, 5 * stepSeconds)) {
    return ["warn", `No step for ${duration(quietSeconds)}: a long evaluation, or a hang.`];
  }
  if (error && errorSeconds < RECENT_ERROR_SECONDS) {
    return ["warn", `Going on after a recent error (${error.kind}) at step ${count(error.step)}.`];
  }
  return null;
}
