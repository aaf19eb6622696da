// Decides which metrics share a chart, and which charts a new visitor sees.

const LEARNING_RATE = "learning rate";
const MOST_SERIES = 6; // the theme has as many colours
const DEFAULT_CHARTS = 6;

const { compare } = new Intl.Collator("en", { numeric: true });

/** With a space for the slash, `val/` comes before `val_ema/`. */
const inOrder = (a, b) => compare(a.replace("/", " "), b.replace("/", " "));

/** Maps each chart's title to its metrics: `train/loss` and `val/loss` are both in `loss`. */
export function topicsOf(names) {
  const topics = new Map();
  for (const name of names.toSorted(inOrder)) {
    const shared = name.startsWith("lr/")
      ? LEARNING_RATE
      : name.replace(/^(train|val|val_ema)\//, "");
    const title = topics.get(shared)?.length >= MOST_SERIES ? name : shared;
    topics.set(title, [...(topics.get(title) ?? []), name]);
  }
  return topics;
}

export function defaultTitles(topics) {
  const first = ["loss", LEARNING_RATE].filter((title) => topics.has(title));
  const evaluated = [...topics.keys()].filter((title) =>
    topics.get(title).at(-1).startsWith("val"),
  );
  return [...new Set([...first, ...evaluated, ...topics.keys()])].slice(0, DEFAULT_CHARTS);
}
