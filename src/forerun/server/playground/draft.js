// The text that is being typed. Only sending it takes it away.

import { $ } from "./dom.js";
import { changed, state } from "./state.js";

const prompt = $("prompt");
// An on-screen keyboard has no Shift+Enter, and covers half the page whenever the prompt has the focus.
const isTouch = matchMedia("(pointer: coarse)").matches;

export function setDraft(text) {
  prompt.value = state.draft = text;
  changed();
}

/** Puts a message that got no reply before whatever has been typed since. */
export function giveBack(text) {
  setDraft([text, state.draft].filter(Boolean).join("\n"));
}

export function focusDraft() {
  if (!isTouch) prompt.focus();
}

prompt.value = state.draft;
prompt.placeholder = isTouch ? "Ask anything." : "Ask anything. Enter sends, and Shift+Enter starts a new line.";
prompt.oninput = () => {
  state.draft = prompt.value;
  changed();
};

prompt.onkeydown = (event) => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  if (isTouch && !event.ctrlKey && !event.metaKey) return;
  event.preventDefault();
  if (!event.repeat) $("composer").requestSubmit();
};

$("examples").onclick = ({ target }) => {
  if (!target.value) return;
  let typed = state.draft;
  for (const { value } of $("examples").children) {
    if (typed === value) typed = "";
    else if (typed.endsWith(`\n\n${value}`)) typed = typed.slice(0, -value.length - 2);
  }
  setDraft(typed ? `${typed}\n\n${target.value}` : target.value);
  focusDraft();
};
