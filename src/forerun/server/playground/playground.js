// The page: its controls, the chat and the race.

import { NeedsKey, modelName, useKey } from "./client.js";
import { Reply } from "./reply.js";

const $ = (id) => document.getElementById(id);
const make = (tag, properties) => Object.assign(document.createElement(tag), properties);
const settings = $("settings").elements;

let conversation = [];
let lanes = emptyLanes();
let raced = false;
let running = null;

// The chat

async function chat(content, signal) {
  const question = { role: "user", content };
  const bubble = make("p", { className: "question", dir: "auto", textContent: content });
  const reply = new Reply();
  $("turns").append(bubble, reply.element);
  $("chat").scrollTop = 0;
  $("prompt").value = "";
  try {
    await reply.record(request([...conversation, question], settings.speculate.checked), signal);
  } finally {
    if (reply.pieces.length) {
      conversation.push(question, { role: "assistant", content: reply.whole("text") });
    } else {
      bubble.remove();
      reply.element.remove();
      $("prompt").value = [content, $("prompt").value].filter(Boolean).join("\n");
    }
  }
}

// The race

async function race(content, signal) {
  const common = { seed: crypto.getRandomValues(new Uint32Array(1))[0], ...request([{ role: "user", content }]) };
  raced = false;
  lanes = emptyLanes();
  try {
    for (const { name, reply } of lanes) {
      announce("", `Recording the ${name} run…`);
      await reply.record({ ...common, speculate: name === "speculative" }, signal);
    }
  } catch (error) {
    announce("", "The race did not finish.");
    throw error;
  }
  raced = true;
  judge(lanes[0].reply, lanes[1].reply, common.seed);
  if (matchMedia("(prefers-reduced-motion: reduce)").matches) seekLanes(Infinity);
  else await replay(signal);
}

function emptyLanes() {
  return ["plain", "speculative"].map((name) => {
    const lane = { name, reply: new Reply(), progress: $(name).querySelector("progress") };
    $(name).querySelector(".reply")?.remove();
    $(name).append(lane.reply.element);
    lane.progress.value = 0;
    return lane;
  });
}

function judge(plain, speculative, seed) {
  const ratio = speculative.speed / plain.speed;
  const speed = Number.isFinite(ratio)
    ? `Speculation decoded ${ratio.toFixed(2)} times as fast, with seed ${seed}.`
    : "The reply is too short to time.";
  for (const part of ["reasoning", "text"]) {
    if (plain.whole(part) === speculative.whole(part)) continue;
    const [one, other] = [plain, speculative].map((reply) => [...reply.whole(part)]);
    let same = 0;
    while (one[same] === other[same]) same++;
    const place = `character ${same + 1}${part === "reasoning" ? " of the thinking" : ""}`;
    return announce("unequal", speed, `The texts differ from ${place}.`);
  }
  announce("equal", speed, "Both texts are equal.");
}

function announce(outcome, detail, headline = "") {
  $("verdict").className = outcome;
  $("verdict").replaceChildren(make("strong", { textContent: headline }), " ", detail);
}

/** Plays both recordings on one clock. Stopping skips to their end. */
async function replay(signal) {
  for (const { reply } of lanes) reply.rewind();
  const start = performance.now();
  while (!seekLanes(signal.aborted ? Infinity : (performance.now() - start) / 1000)) {
    await new Promise(requestAnimationFrame);
  }
}

/** Returns whether both lanes have ended. */
function seekLanes(clock) {
  for (const { reply, progress } of lanes) progress.value = reply.seek(clock);
  return lanes.every(({ progress }) => progress.value === 1);
}

// The controls

function request(messages, speculate) {
  const system = settings.system.value ? [{ role: "system", content: settings.system.value }] : [];
  const body = { model: $("model").textContent, messages: [...system, ...messages], speculate };
  for (const name of ["temperature", "seed", "max_tokens"]) {
    if (settings[name].value) body[name] = settings[name].valueAsNumber;
  }
  return body;
}

/** Runs one job at a time, since a second would slow the first and spoil its figures. */
async function run(job) {
  if (running) return;
  $("error").textContent = "";
  setRunning(new AbortController());
  try {
    await job(running.signal);
  } catch (error) {
    if (!running.signal.aborted) report(error);
  } finally {
    setRunning(null);
  }
}

function setRunning(controller) {
  running = controller;
  if (document.activeElement.matches("#composer button")) $("prompt").focus();
  $("stop").hidden = !running;
  $("send").hidden = $("modes").disabled = $("new-chat").disabled = Boolean(running);
  $("replay").disabled = Boolean(running) || !raced;
}

function report(error) {
  const firstAsking = error instanceof NeedsKey && $("unlock").hidden;
  $("error").textContent = firstAsking ? "" : error.message;
  if (error instanceof NeedsKey) {
    $("unlock").hidden = false;
    $("key").focus();
  }
}

async function connect() {
  $("model").textContent = await modelName();
}

$("composer").onsubmit = (event) => {
  event.preventDefault();
  if (!$("settings").checkValidity()) {
    $("options").open = true;
    $("settings").reportValidity();
  } else if ($("prompt").value.trim()) {
    run((signal) => ($("racing").checked ? race : chat)($("prompt").value, signal));
  }
};

$("prompt").onkeydown = (event) => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  $("composer").requestSubmit();
};

$("unlock").onsubmit = (event) => {
  event.preventDefault();
  useKey($("key").value.trim());
  $("key").value = "";
  run(async () => {
    await connect();
    $("unlock").hidden = true;
    $("prompt").focus();
  });
};

$("examples").onclick = ({ target }) => {
  if (!target.value) return;
  $("prompt").value = target.value;
  $("prompt").focus();
};

$("new-chat").onclick = () => {
  conversation = [];
  $("turns").replaceChildren();
  $("error").textContent = "";
  $("prompt").focus();
};

$("replay").onclick = () => run(replay);
$("stop").onclick = () => running.abort();
document.onkeydown = (event) => {
  if (event.key === "Escape" && !event.isComposing) running?.abort();
};

connect().catch(report);
