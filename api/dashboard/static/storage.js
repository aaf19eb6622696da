// The browser's storage or, where its settings forbid that, memory.

function open(name) {
  try {
    if (window[name]) return window[name];
  } catch {
    // Even reading the property throws when site data is blocked.
  }
  const items = new Map();
  return { getItem: (key) => items.get(key) ?? null, setItem: (key, text) => items.set(key, text) };
}

export const forThisTab = open("sessionStorage");
export const forGood = open("localStorage");
