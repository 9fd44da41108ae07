// Talks to the server. Only `poll` decides the state of the connection; all else reads it.

const POLL_MS = 500;
const PATIENCE_MS = 3000; // a suspended server takes a request, and never answers it

// `state` is "connecting", "online", "offline", "needs key" or "wrong key". `status` is the last
// answer to /status, and `heard` is its time. Each poll ends with a "change" event.
export const connection = Object.assign(new EventTarget(), { state: "connecting" });

let key = sessionStorage.getItem("key");
let keyRefused = false;

export function useKey(given) {
  sessionStorage.setItem("key", (key = given));
  keyRefused = false;
}

export async function getJson(path, options) {
  return (await call(path, options)).json();
}

// Yields the chunks of a streamed completion.
export async function* stream(path, fields, signal) {
  const body = JSON.stringify({ ...fields, stream: true });
  const response = await call(path, { method: "POST", body, signal });
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let rest = "";
  for (let read; !(read = await reader.read().catch(lost)).done; ) {
    const lines = (rest + read.value).split("\n");
    rest = lines.pop();
    for (const line of lines) {
      if (line === "data: [DONE]") return;
      if (!line.startsWith("data: ")) continue;
      const chunk = JSON.parse(line.slice("data: ".length));
      if (chunk.error) throw refusal(chunk.error);
      yield chunk;
    }
  }
  lost();
}

export async function nextAnswer() {
  do await new Promise((resolve) => connection.addEventListener("change", resolve, { once: true }));
  while (connection.state !== "online");
}

export async function poll() {
  if (!document.hidden) {
    connection.state = await probe();
    connection.dispatchEvent(new Event("change"));
  }
  setTimeout(poll, POLL_MS);
}

async function probe() {
  const options = { signal: AbortSignal.timeout(PATIENCE_MS) };
  const tried = key;
  try {
    // The server logs each refusal, so a refused key is tried again only after an outage.
    if (keyRefused) {
      await getJson("health", options);
      return connection.state;
    }
    connection.status = await getJson("status", options);
    connection.heard = new Date();
    return "online";
  } catch (error) {
    const refused = error.code === "invalid_api_key";
    keyRefused = refused && tried === key;
    return !refused ? "offline" : tried ? "wrong key" : "needs key";
  }
}

async function call(path, options) {
  // A header takes bytes, and the server compares the key as UTF-8.
  const bytes = key && String.fromCharCode(...new TextEncoder().encode(key));
  const headers = key ? { Authorization: `Bearer ${bytes}` } : {};
  const response = await fetch(path, { ...options, headers }).catch(lost);
  if (!response.ok) throw refusal((await response.json().catch(lost)).error);
  return response;
}

function refusal({ message, code }) {
  return Object.assign(new Error(message), { code });
}

function lost() {
  throw new Error("the connection to the server was lost; ask again when it is back");
}
