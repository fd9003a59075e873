// A reply as plain data, which can be stored and played again. format.js has its fields.

import { chunks } from "./api.js";

export const newRecording = () => ({ pieces: [], wait: 0, seconds: 0, stats: null, ending: "unsent" });

export const textOf = ({ pieces }) => pieces.map(([, text]) => text).join("");
export const reasoningOf = ({ pieces }) => pieces.map(([, , reasoning]) => reasoning).join("");

/** Streams the reply into `recording`. `changed` is also called while only the clock moves. */
export async function record(recording, request, server, signal, changed) {
  const start = performance.now();
  const clock = (since = 0) => Math.round(performance.now() - start - since * 1000) / 1000;
  const tick = () => {
    recording.seconds = clock();
    changed();
  };
  const ticker = setInterval(tick, 250);
  let reason;
  recording.ending = "open";
  tick();
  try {
    for await (const { choices, stats } of chunks(request, signal)) {
      const { delta, guessed, finish_reason } = choices[0] ?? {};
      if (guessed !== undefined) {
        if (!recording.pieces.length) recording.wait = clock();
        const at = recording.pieces.length && clock(recording.wait);
        recording.pieces.push([at, delta.content ?? "", delta.reasoning_content ?? "", guessed]);
      }
      reason = finish_reason ?? reason;
      recording.stats = stats ?? recording.stats;
      tick();
    }
    recording.ending = reason === "length" ? limitOf(recording.stats, request, server) : "complete";
  } catch (error) {
    recording.ending = signal.aborted ? "stopped" : "broken";
    throw error;
  } finally {
    clearInterval(ticker);
    tick();
  }
}

function limitOf({ prompt_tokens, new_tokens }, request, server) {
  if (new_tokens === request.max_tokens) return "max_tokens";
  return prompt_tokens + new_tokens >= server.context_length ? "context" : "server_limit";
}
