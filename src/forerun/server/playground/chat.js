// The chat, and the earlier ones that New chat has put aside.

import { TooLong } from "./api.js";
import { $, make } from "./dom.js";
import { focusDraft, giveBack, setDraft } from "./draft.js";
import { Playback } from "./playback.js";
import { newRecording, record, textOf } from "./recording.js";
import { request } from "./settings.js";
import { changed, state } from "./state.js";
import { Writer } from "./writer.js";

/** `connect` gives the server's status. */
export async function chat(question, connect, signal) {
  const history = state.chat.flatMap((turn) => [
    { role: "user", content: turn.question },
    { role: "assistant", content: textOf(turn.reply) },
  ]);
  const turn = { question, reply: newRecording() };
  state.chat.push(turn);
  setDraft("");
  const playback = showTurn(turn);
  $("chat").scrollTop = 0;
  let server;
  try {
    server = await connect();
    await record(turn.reply, request([...history, { role: "user", content: question }]), server, signal, () => {
      playback.seek();
      changed();
    });
  } catch (error) {
    if (!(error instanceof TooLong) || !history.length) throw error;
    const isMost = question.length > history.reduce((sum, { content }) => sum + content.length, 0);
    const context = `the model's context of ${server.context_length.toLocaleString("en")} tokens`;
    throw new Error(
      isMost
        ? `This message and the chat before it do not fit ${context}. Shorten the message, or press New chat.`
        : `This chat has filled ${context}. Press New chat to go on; your message stays in the box.`,
    );
  } finally {
    if (takeBackUnanswered()) show();
  }
}

function takeBackUnanswered() {
  const isUnanswered = state.chat.at(-1)?.reply.pieces.length === 0;
  if (isUnanswered) giveBack(state.chat.pop().question);
  return isUnanswered;
}

function showTurn({ question, reply }) {
  const bubble = make("div", { className: "question", dir: "auto" });
  const writer = new Writer(bubble);
  writer.write(question, false);
  writer.end();
  const playback = new Playback(reply, { inChat: true });
  playback.seek();
  $("turns").append(bubble, playback.element);
  return playback;
}

function show() {
  $("turns").replaceChildren();
  state.chat.forEach(showTurn);
  $("earlier").replaceChildren(
    ...state.earlier.map((turns) => {
      const title = turns[0].question.trim().slice(0, 200);
      return make("button", { type: "button", dir: "auto", textContent: title, onclick: () => switchTo(turns) });
    }),
  );
  $("new-chat").disabled = !state.chat.length;
}

function switchTo(turns) {
  state.earlier = [state.chat, ...state.earlier].filter((other) => other.length && other !== turns);
  state.chat = turns;
  changed();
  show();
  $("error").textContent = "";
  $("chat").scrollTop = 0;
  focusDraft();
}

$("new-chat").onclick = () => switchTo([]);
$("forget").onclick = () => {
  if (!confirm("Delete this tab's earlier chats for good?")) return;
  state.earlier = [];
  switchTo(state.chat);
};

takeBackUnanswered();
show();
