// The ranks, and the nodes that have none.

import { byId, element, empty, show, table } from "./dom.js";

export function showRanks({ workers, nodes }) {
  show(byId("ranks"), [workers, nodes], () => {
    const leader = nodes.length > 1 && nodes.find((node) => node.leads)?.name;
    const named = (name) => [name, name === leader && element("span.tag", "leader")];
    const spare = nodes.filter((node) => !workers.some((worker) => worker.host === node.name));
    const rows = [
      ...workers.map(({ rank, host, pid }) => [rank, named(host), pid]),
      ...spare.map(({ name }) => ["–", named(name), "no ranks"]),
    ];
    return rows.length ? table(["Rank", "Node", "Process"], rows) : empty("No rank is running.");
  });
}
