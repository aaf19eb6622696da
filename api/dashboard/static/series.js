// One metric's history, kept up to date and small however long the run is.

import { read } from "./api.js";

const POINTS = 1000;
const LEAST_NEW_POINTS = 3; // the last one and both extremes

export class Series {
  steps = [];
  values = [];
  #seen = null;
  #generation = null;

  constructor(name) {
    this.name = name;
  }

  /** Gets the points after step `from`. A new `generation` means that old ones may have changed. */
  async update(status, from, generation) {
    const seen = `${generation} ${status.step} ${status.metrics[this.name]}`;
    if (seen === this.#seen) return;
    const extend = generation === this.#generation && this.steps.length < 3 * POINTS;
    const since = Math.max(from, extend ? (this.steps.at(-1) ?? from) : from);
    const share = Math.max(1, status.step - since) / Math.max(1, status.step - from);
    const most = Math.max(LEAST_NEW_POINTS, Math.ceil(POINTS * share));
    const query = { name: this.name, since_step: since, max_points: most };
    const { steps, values } = await read("metrics/history", query);
    const kept = (_, index) => extend && this.steps[index] > from;
    this.values = [...this.values.filter(kept), ...values];
    this.steps = [...this.steps.filter(kept), ...steps];
    this.#seen = seen;
    this.#generation = generation;
  }

  /** The index of the point nearest to `step`, or of the last point if `step` is null. */
  nearest(step) {
    const after = step == null ? -1 : this.steps.findIndex((own) => own >= step);
    if (after < 0) return this.steps.length - 1;
    return after > 0 && step - this.steps[after - 1] < this.steps[after] - step ? after - 1 : after;
  }
}
