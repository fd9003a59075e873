// Keeps the page's state across a reload and Back. It belongs to one tab, so no other can read or overwrite it.

import { $, make } from "./dom.js";
import { parse } from "./format.js";

const KEY = `forerun ${location.pathname}`; // One host may have several servers behind it.

export const state = parse(read());
let unsaved = false;
let timer = null;
let outdated = false;

/** To be called after each change of `state`. */
export function changed() {
  unsaved = true;
  timer ??= setTimeout(save, 500);
}

function read() {
  try {
    return typeof history.state === "string" ? history.state : sessionStorage.getItem(KEY);
  } catch {
    return null; // Storage is blocked.
  }
}

function save() {
  clearTimeout(timer);
  timer = null;
  if (!unsaved || outdated) return;
  const text = JSON.stringify(state);
  const stored = succeeds(() => sessionStorage.setItem(KEY, text));
  const inHistory = (!stored || history.state) && succeeds(() => history.replaceState(stored ? null : text, ""));
  unsaved = !stored && !inHistory;
  const risk = unsaved ? "a reload would lose your latest changes" : "only a reload or Back brings this chat back";
  $("unsaved").textContent = stored ? "" : `The browser's storage is full or blocked, so ${risk}.`;
}

function succeeds(write) {
  try {
    write();
    return true;
  } catch {
    return false;
  }
}

// Phones close a tab without the last two events.
document.addEventListener("visibilitychange", () => document.hidden && save());
addEventListener("pagehide", save);
addEventListener("beforeunload", (event) => {
  save();
  if (unsaved && !outdated) event.preventDefault();
});

// Some browsers freeze the page despite no-store. Revived by Back, it would overwrite what a later visit has stored.
addEventListener("pageshow", ({ persisted }) => {
  outdated = persisted;
  if (outdated) location.reload();
});

$("unread").hidden = state.unread === null;
$("download-unread").onclick = () => {
  make("a", { href: URL.createObjectURL(new Blob([state.unread])), download: "forerun-playground.txt" }).click();
};
$("discard-unread").onclick = () => {
  if (!confirm("Discard the copy for good?")) return;
  state.unread = null;
  $("unread").hidden = true;
  changed();
};
