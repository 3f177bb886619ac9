// Asks the server. The API key stays in this tab's session storage, and travels only as a header.

const KEY_ITEM = "rollout-worker/key";
// Answers that hold users' own values, among which an integer may be too wide for a double.
const VERBATIM = new Set(["row", "group"]);

export class KeyNeeded extends Error {
  wasWrong = sessionStorage.getItem(KEY_ITEM) !== null;
}

export function rememberKey(key) {
  sessionStorage.setItem(KEY_ITEM, key);
}

export function query(parameters) {
  return new URLSearchParams(Object.entries(parameters).filter(([, value]) => value != null && value !== ""));
}

export async function ask(question, parameters, signal) {
  const key = sessionStorage.getItem(KEY_ITEM);
  const headers = key ? { Authorization: `Bearer ${asHeader(key)}` } : {};
  let response;
  try {
    response = await fetch(`viewer/data/${question}?${query(parameters)}`, { headers, signal });
  } catch (error) {
    throw signal.aborted ? error : new Error("The server does not answer. It may have stopped.");
  }
  if (response.status === 401) throw new KeyNeeded();
  const text = await response.text();
  if (!response.ok) throw new Error(messageIn(text) ?? `The server answered ${response.status}.`);
  return JSON.parse(text, VERBATIM.has(question) ? keepWideIntegers : undefined);
}

/** Asks again, and calls `show` each time, until `isDone`. */
export async function askUntil(question, parameters, signal, isDone, show, intervalMs = 50) {
  for (;;) {
    const answer = await ask(question, parameters, signal);
    show(answer);
    if (isDone(answer)) return;
    await pause(intervalMs, signal);
  }
}

/** Lasts for as long as the tab is hidden, so that a forgotten tab costs the worker nothing. */
export async function pause(milliseconds, signal) {
  await new Promise((resolve) => setTimeout(resolve, milliseconds));
  while (document.hidden) {
    await new Promise((resolve) => document.addEventListener("visibilitychange", resolve, { once: true }));
  }
  signal.throwIfAborted();
}

function asHeader(text) {
  return String.fromCharCode(...new TextEncoder().encode(text));
}

function messageIn(text) {
  try {
    return JSON.parse(text).error.message;
  } catch {
    return null;
  }
}

function keepWideIntegers(_key, value, context) {
  const isWide = typeof value === "number" && !Number.isSafeInteger(value) && /^-?\d+$/.test(context?.source);
  return isWide ? JSON.rawJSON(context.source) : value;
}
