// Paints events, and points that are not finite, onto a plot.

export const MARKED_KINDS = ["checkpoint", "restart", "command", "failure"];

/** Reads a colour of the current theme. */
export const colour = (name) => getComputedStyle(document.body).getPropertyValue(`--${name}`);

/** Without the events of steps that a later rollback gave up. The oldest must come first. */
export function unabandoned(events) {
  let limit = Infinity;
  const kept = [];
  for (const event of [...events].reverse()) {
    if (event.step <= limit) kept.push(event);
    const isDone = event.kind === "command" && event.level === "info";
    if (isDone && event.message.startsWith("rollback ")) limit = Math.min(limit, event.step);
  }
  return kept.reverse();
}

export function paintEvents(plot, events) {
  const { top, height } = plot.bbox;
  const unit = devicePixelRatio;
  for (const kind of MARKED_KINDS) {
    const steps = events.filter((event) => event.kind === kind).map((event) => event.step);
    paint(plot, kind, steps, (context, x) => {
      if (kind === "checkpoint") return triangle(context, x, top + height, -7 * unit);
      context.setLineDash(kind === "command" ? [unit, 3 * unit] : [5 * unit, 3 * unit]);
      context.moveTo(x, top);
      context.lineTo(x, top + height);
      context.stroke();
      context.beginPath();
      if (kind === "command") context.arc(x, top, 3.5 * unit, 0, 2 * Math.PI);
      else if (kind === "restart")
        context.rect(x - 3.5 * unit, top - 3.5 * unit, 7 * unit, 7 * unit);
      else triangle(context, x, top - 3.5 * unit, 8 * unit);
    });
  }
}

export function paintNotFinite(plot, steps) {
  paint(plot, "not-finite", steps, (context, x) => {
    context.rect(x - 2 * devicePixelRatio, plot.bbox.top, 4 * devicePixelRatio, plot.bbox.height);
  });
}

function paint(plot, name, steps, shape) {
  const context = plot.ctx;
  context.save();
  context.fillStyle = context.strokeStyle = colour(name);
  context.lineWidth = devicePixelRatio;
  for (const x of new Set(steps.map((step) => Math.round(plot.valToPos(step, "x", true))))) {
    context.beginPath();
    shape(context, x);
    context.fill();
  }
  context.restore();
}

function triangle(context, x, base, height) {
  context.moveTo(x - 0.6 * height, base);
  context.lineTo(x + 0.6 * height, base);
  context.lineTo(x, base + height);
}
