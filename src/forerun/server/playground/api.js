// The server's API. URLs are relative, so that the page works behind a path prefix.

/** The server sends a keep-alive every 5 seconds, so it has missed two by then. */
export const SILENT_SECONDS = 12;

let credentials = null;
let watchdog;
let silent = () => {};

export class NeedsKey extends Error {}
export class TooLong extends Error {}

/** A header holds bytes, and the server compares them with its key's UTF-8. */
export function useKey(key) {
  const bytes = Array.from(new TextEncoder().encode(key), (byte) => String.fromCharCode(byte));
  credentials = { Authorization: `Bearer ${bytes.join("")}` };
}

/** `listener` gets true when an open request has been silent for too long, and false when that ends. */
export function onSilence(listener) {
  silent = listener;
}

export async function serverStatus(signal) {
  try {
    return await (await call("playground/status", { signal })).json();
  } finally {
    expectMore(false);
  }
}

/** The chunks of one streamed reply. Aborting `signal` cancels the request. */
export async function* chunks(request, signal) {
  const stream_options = { include_usage: true, include_drafts: true };
  const body = JSON.stringify({ ...request, stream: true, stream_options });
  try {
    const response = await call("v1/chat/completions", { method: "POST", body, signal });
    for await (const line of lines(response.body)) {
      signal.throwIfAborted();
      if (!line.startsWith("data:")) continue;
      const data = line.slice("data:".length).trim();
      if (data === "[DONE]") return;
      const chunk = JSON.parse(data);
      if (chunk.error) throw new Error(chunk.error.message);
      yield chunk;
    }
  } finally {
    expectMore(false);
  }
  throw new Error("The connection closed before the reply ended.");
}

async function call(path, options) {
  expectMore(true);
  const headers = { "Content-Type": "application/json", ...credentials };
  const response = await fetch(path, { ...options, headers }).catch(() => {
    throw new Error("The server cannot be reached. Is it still running?");
  });
  if (response.ok) return response;
  if (response.status === 401) {
    throw new NeedsKey(credentials ? "The server refused that key." : "Enter the server's API key first.");
  }
  const body = await response.json().catch(() => null); // A proxy's errors are not JSON.
  const Refusal = body?.error?.code === "context_length_exceeded" ? TooLong : Error;
  throw new Refusal(body?.error?.message ?? `The server answered with status ${response.status}.`);
}

/** The whole lines of a stream, until it ends or breaks. */
async function* lines(stream) {
  const reader = stream.pipeThrough(new TextDecoderStream()).getReader();
  for (let open = ""; ; ) {
    expectMore(true);
    const { value, done } = await reader.read().catch(() => ({ done: true }));
    if (done) return;
    const whole = (open + value).split("\n");
    open = whole.pop();
    yield* whole;
  }
}

function expectMore(expected) {
  clearTimeout(watchdog);
  silent(false);
  if (expected) watchdog = setTimeout(silent, SILENT_SECONDS * 1000, true);
}
