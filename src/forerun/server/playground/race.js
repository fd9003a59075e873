// The race: one prompt is recorded plainly and then with speculation, and both are replayed side by side.

import { $, make } from "./dom.js";
import { Playback } from "./playback.js";
import { newRecording, record } from "./recording.js";
import { isGreedy, request } from "./settings.js";
import { changed, state } from "./state.js";
import { verdict } from "./verdict.js";

const LANES = ["plain", "speculative"];
const INTRODUCTION = { detail: "One prompt and one seed, decoded plainly and then with speculation." };

const playbacks = {};

/** `connect` gives the server's status. */
export async function race(prompt, connect, signal) {
  try {
    await recordBoth(prompt, connect, signal);
  } finally {
    show();
  }
  if (!matchMedia("(prefers-reduced-motion: reduce)").matches) await replay(signal);
}

/** The last race is kept until this one has a token. */
async function recordBoth(prompt, connect, signal) {
  const next = { prompt, seed: null, alone: null, plain: newRecording(), speculative: newRecording() };
  lineUp(next);
  seek(Infinity);
  announce({ detail: "Waiting for the server…" });
  const before = await connect();
  if (!before.speculates) throw new Error("This server does not speculate, so a race has nothing to compare.");
  const common = request([{ role: "user", content: prompt }], true);
  common.seed ??= crypto.getRandomValues(new Uint32Array(1))[0];
  if (!isGreedy()) next.seed = common.seed;
  for (const lane of LANES) {
    announce({ detail: `Recording the ${lane} run…` });
    await record(next[lane], lane === "plain" ? { ...common, speculate: false } : common, before, signal, () => {
      playbacks[lane].seek();
      if (next.plain.pieces.length) state.race = next;
      changed();
    });
  }
  const after = await connect();
  next.alone = before.in_flight === 0 && after.submitted === before.submitted + LANES.length;
  changed();
}

/** Plays both recordings on one clock. Stopping skips to their end. */
export async function replay(signal) {
  lineUp(state.race);
  const start = performance.now();
  const end = Math.max(...LANES.map((lane) => state.race[lane].pieces.at(-1)?.[0] ?? 0));
  for (let clock = 0; clock < end && !signal.aborted; clock = (performance.now() - start) / 1000) {
    seek(clock);
    await new Promise(requestAnimationFrame);
  }
  seek(Infinity);
}

function show() {
  lineUp(state.race);
  seek(Infinity);
  announce(state.race ? verdict(state.race) : INTRODUCTION);
}

function lineUp(race) {
  $("raced").querySelector("q").textContent = race?.prompt ?? "";
  for (const lane of LANES) {
    playbacks[lane]?.element.remove();
    playbacks[lane] = new Playback(race?.[lane] ?? newRecording(), { inChat: false });
    $(lane).append(playbacks[lane].element);
  }
}

function seek(clock) {
  for (const lane of LANES) $(lane).querySelector("progress").value = playbacks[lane].seek(clock);
}

function announce({ outcome = "", headline = "", detail }) {
  $("verdict").className = outcome;
  $("verdict").replaceChildren(make("strong", { textContent: headline }), " ", detail);
}

show();
