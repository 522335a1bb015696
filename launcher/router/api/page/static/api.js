// Requests to the server, with the key of this tab.

const ROOT = new URL("../", import.meta.url); // with whatever prefix a proxy gives it
const KEY_ITEM = `shardkeeper key for ${ROOT.pathname}`;
const TIMEOUT_MS = 10_000;

/** `status` is 0 if no answer came. */
export class ApiError extends Error {
  constructor(status, message) {
    super(message);
    this.status = status;
  }
}

let key = withStorage((storage) => storage.getItem(KEY_ITEM));

export function storedKey() {
  return key;
}

export function storeKey(given) {
  key = given;
  withStorage((storage) => storage.setItem(KEY_ITEM, given));
}

export function forgetKey() {
  key = null;
  withStorage((storage) => storage.removeItem(KEY_ITEM));
}

/** A browser that blocks cookies blocks this too. The key then lasts until the page is reloaded. */
function withStorage(use) {
  try {
    return use(sessionStorage);
  } catch {
    return null;
  }
}

export async function get(path) {
  return readJson(await request(path, { signal: AbortSignal.timeout(TIMEOUT_MS) }));
}

export async function post(path, body, signal = AbortSignal.timeout(TIMEOUT_MS)) {
  return readJson(await request(path, { method: "POST", body, signal }));
}

/** Yields the JSON of each server-sent event, and throws unless the stream ends as it should. */
export async function* stream(path, body, signal) {
  const response = await request(path, { method: "POST", body, signal });
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let unfinished = "";
  for (;;) {
    const { value, done } = await reader.read().catch(() => ({ done: true }));
    if (done) throw new ApiError(0, "The connection ended before the answer did.");
    const lines = (unfinished + value).split("\n");
    unfinished = lines.pop();
    for (const line of lines.filter((each) => each.startsWith("data:"))) {
      const data = line.slice("data:".length).trim();
      if (data === "[DONE]") return;
      const event = JSON.parse(data);
      if (event.error) throw new ApiError(response.status, event.error.message ?? event.error);
      yield event;
    }
  }
}

async function request(path, { method = "GET", body, signal }) {
  const headers = {};
  if (key) headers["x-api-key"] = key; // `Authorization` may be taken by a proxy's own login
  if (body) headers["content-type"] = "application/json";
  // A redirect could carry the key to another host.
  const options = { method, headers, signal, body: JSON.stringify(body), cache: "no-store", redirect: "error" };
  const response = await fetch(new URL(path, ROOT), options).catch(() => {
    throw new ApiError(0, "The server does not answer.");
  });
  if (response.ok) return response;
  const refusal = await response.json().catch(() => null);
  throw new ApiError(response.status, refusal?.error?.message ?? `The answer was HTTP ${response.status}.`);
}

function readJson(response) {
  return response.json().catch(() => {
    throw new ApiError(0, "The answer was cut off, or is not the server's.");
  });
}
