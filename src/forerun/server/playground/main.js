// Runs one job at a time, since a second would slow the first and spoil its figures, and says how it failed.

import { NeedsKey, SILENT_SECONDS, TooLong, onSilence, serverStatus, useKey } from "./api.js";
import { chat } from "./chat.js";
import { $ } from "./dom.js";
import { focusDraft } from "./draft.js";
import { race, replay } from "./race.js";
import { checkSettings, useDefaultsOf } from "./settings.js";
import { changed, state } from "./state.js";
import { isFinished } from "./verdict.js";

let running = null;
let server = null;

/** Each job asks anew, since the server may have been started again with another model. */
async function connect() {
  server = await serverStatus(running?.signal);
  $("model").textContent = server.model;
  $("unlock").hidden = true;
  useDefaultsOf(server);
  return server;
}

async function run(job) {
  if (running) return;
  $("error").textContent = "";
  setRunning(new AbortController());
  const { signal } = running;
  try {
    await job(signal);
  } catch (error) {
    if (!signal.aborted) report(error);
  } finally {
    setRunning(null);
  }
}

function setRunning(controller) {
  running = controller;
  if (document.activeElement.matches("#send, #stop, #replay")) focusDraft();
  $("stop").disabled = !running;
  $("send").disabled = $("modes").disabled = Boolean(running);
  $("new-chat").disabled = Boolean(running) || !state.chat.length;
  $("replay").disabled = Boolean(running) || !isFinished(state.race);
}

function report(error) {
  $("error").textContent = error.message;
  if (error instanceof NeedsKey) askForKey();
  if (error instanceof TooLong) {
    const text = state.settings.system.trim() ? "This message with the system prompt" : "This message";
    const tokens = server.context_length.toLocaleString("en");
    $("error").textContent = `${text} is too long for the model's context of ${tokens} tokens. Shorten it.`;
  }
}

function askForKey() {
  $("unlock").hidden = false;
  $("key").focus();
}

$("composer").onsubmit = (event) => {
  event.preventDefault();
  if (!state.draft.trim() || !checkSettings()) return;
  run((signal) => (state.mode === "race" ? race : chat)(state.draft, connect, signal));
};

$("unlock").onsubmit = (event) => {
  event.preventDefault();
  const key = $("key").value.trim();
  $("key").value = "";
  if (key) useKey(key);
  run(() => connect().then(focusDraft));
};

$("modes").onchange = ({ target }) => {
  state.mode = target.value;
  $("error").textContent = "";
  changed();
};

$("replay").onclick = () => run(replay);
$("stop").onclick = () => running.abort();
document.onkeydown = (event) => {
  if (event.key === "Escape" && !event.isComposing) running?.abort();
};

// A double click is one action, whichever button has come under the pointer since the first.
document.addEventListener(
  "click",
  (event) => {
    if (event.detail < 2 || !event.target.closest("button")) return;
    event.preventDefault();
    event.stopPropagation();
  },
  { capture: true },
);

onSilence((isSilent) => {
  const warning = `The server has sent nothing for over ${SILENT_SECONDS} seconds. It may be stuck.`;
  $("silence").textContent = isSilent ? warning : "";
});

$("racing").checked = state.mode === "race";
setRunning(null);
focusDraft();
connect().catch((error) => (error instanceof NeedsKey ? askForKey() : report(error)));
