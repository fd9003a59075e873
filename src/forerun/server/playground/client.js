// The server's API. URLs are relative, so that the page works behind a path prefix.

let credentials = {};

export class NeedsKey extends Error {}

export function useKey(key) {
  credentials = { Authorization: `Bearer ${key}` };
}

export async function modelName() {
  const { data } = await (await call("v1/models")).json();
  return data[0].id;
}

/** The chunks of one streamed reply. Aborting `signal` cancels the request. */
export async function* chunks(request, signal) {
  const stream_options = { include_usage: true, include_drafts: true };
  const body = JSON.stringify({ ...request, stream: true, stream_options });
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
  throw new Error("The connection closed before the reply ended.");
}

async function call(path, options) {
  const headers = { "Content-Type": "application/json", ...credentials };
  const response = await fetch(path, { ...options, headers }).catch(() => {
    throw new Error("The server cannot be reached. Is it still running?");
  });
  if (response.ok) return response;
  if (response.status === 401) throw new NeedsKey("The server refused that key.");
  const body = await response.json().catch(() => null); // A proxy's errors are not JSON.
  throw new Error(body?.error?.message ?? `The server answered with status ${response.status}.`);
}

/** The whole lines of a stream, until it ends or breaks. */
async function* lines(stream) {
  const reader = stream.pipeThrough(new TextDecoderStream()).getReader();
  for (let open = ""; ; ) {
    const { value, done } = await reader.read().catch(() => ({ done: true }));
    if (done) return;
    const whole = (open + value).split("\n");
    open = whole.pop();
    yield* whole;
  }
}
