// Requests to the daemon. Paths are relative, so that a proxy may add a prefix.

import { token } from "./token.js";

const READ_MILLISECONDS = 60000;
let clockOffset = 0;

export class Refusal extends Error {
  constructor(status, detail) {
    super(detail);
    // 403 is what loopback says to a read without the token that came under another host name.
    this.wantsToken = status === 401 || status === 403;
  }
}

/** How fetch says that the daemon is away, which the top of the page shows. */
export const isUnreachable = (error) => error instanceof TypeError;

/** The age of one of the daemon's timestamps, by its clock: the browser's may be wrong. */
export const secondsSince = (time) => (Date.now() + clockOffset - new Date(time)) / 1000;

export async function request(path, { headers = {}, ...options } = {}) {
  if (token()) headers = { ...headers, Authorization: `Bearer ${token()}` };
  const response = await fetch(`v1/${path}`, { cache: "no-store", headers, ...options });
  const offset = Date.parse(response.headers.get("Date")) - Date.now();
  clockOffset = Math.abs(offset) > 5000 ? offset : 0; // the header has only whole seconds
  if (response.ok) return response;
  const problem = await response.json().catch(() => ({}));
  throw new Refusal(response.status, problem.detail ?? `the answer was ${response.status}`);
}

export async function read(path, query) {
  const address = query ? `${path}?${new URLSearchParams(query)}` : path;
  return (await request(address, { signal: AbortSignal.timeout(READ_MILLISECONDS) })).json();
}

export const sleep = (milliseconds) => new Promise((resolve) => setTimeout(resolve, milliseconds));

/** Wraps a refresh so that calls during one are dropped: a slow daemon gets no backlog. */
export function oneAtATime(refresh) {
  let isBusy = false;
  return async (...args) => {
    if (isBusy) return;
    isBusy = true;
    try {
      await refresh(...args);
    } finally {
      isBusy = false;
    }
  };
}
