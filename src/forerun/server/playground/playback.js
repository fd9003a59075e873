// A recording on the page: its coloured text, its figures and its state, at any moment of its clock.

import { fromTemplate } from "./dom.js";
import { Writer } from "./writer.js";

const STALL_SECONDS = 5;
const NOTES = {
  max_tokens: "Cut at “Most tokens”, which you can raise in the settings.",
  context: "The model's context is full, so the reply ends here.",
  server_limit: "Cut at the server's limit of tokens. Set “Most tokens” for a longer reply.",
  stopped: "Stopped.",
  broken: "Broken off.",
};

export class Playback {
  element = fromTemplate("reply");
  // Found once, since a search would pass over all of the text for each token.
  #parts = Object.fromEntries(Array.from(this.element.querySelectorAll("[class]"), (part) => [part.className, part]));
  #recording;
  #inChat;
  #text = new Writer(this.#parts.text);
  #reasoning = new Writer(this.#parts.reasoning);
  #shown = 0;
  #passes = 0;

  /** A chat's seconds count from the request, and a race's from the first token. */
  constructor(recording, { inChat }) {
    this.#recording = recording;
    this.#inChat = inChat;
  }

  /** Goes forward to `clock` seconds after the first token. Returns the share that is now shown. */
  seek(clock = Infinity) {
    const { pieces, wait, seconds, ending } = this.#recording;
    while (pieces[this.#shown]?.[0] <= clock) this.#showNext();
    const caughtUp = this.#shown === pieces.length;
    if (caughtUp && ending !== "open") for (const writer of [this.#text, this.#reasoning]) writer.end();

    const stats = caughtUp ? this.#recording.stats : null;
    const decoding = stats?.decode_seconds ?? pieces[this.#shown - 1]?.[0];
    const decoded = this.#shown > 1 ? this.#shown - 1 : NaN;
    this.#figure("speed", decoded / decoding, 1);
    this.#figure("yield", decoded / (stats?.target_passes ?? this.#passes), 2);
    this.#figure("tokens", this.#shown, 0);
    this.#figure("seconds", this.#inChat ? seconds : caughtUp ? decoding : clock, 1);
    const waited = this.#inChat && wait >= 0.5;
    this.#parts.wait.textContent = waited ? `, ${wait.toFixed(1)} of them before the first token` : "";
    this.#parts.note.textContent = caughtUp ? this.#note() : "";
    this.element.ariaBusy = ending === "open";
    return caughtUp ? Number(pieces.length > 0) : this.#shown / pieces.length;
  }

  #showNext() {
    const { pieces } = this.#recording;
    // A pass ends with the token that the target supplies, so the token after it starts another.
    if (pieces[this.#shown - 1]?.[3] === false) this.#passes++;
    const [, text, reasoning, guessed] = pieces[this.#shown++];
    this.#reasoning.write(reasoning, guessed);
    this.#text.write(text, guessed);
  }

  #note() {
    const { pieces, wait, seconds, ending } = this.#recording;
    if (ending === "unsent" && this.#inChat) return "Waiting for the server…";
    if (ending === "open") {
      if (!pieces.length) return `Reading the prompt… ${Math.floor(seconds)} s`;
      const stalled = Math.floor(seconds - wait - pieces.at(-1)[0]);
      return stalled < STALL_SECONDS ? "" : `Waiting for the next token… ${stalled} s`;
    }
    const { text, reasoning } = this.#parts;
    const lack = reasoning.hasChildNodes() ? "The model did not get past its thinking." : "The reply is empty.";
    const notes = [
      pieces.length && !text.hasChildNodes() && lack,
      NOTES[ending],
      this.#inChat && ending === "context" && "Press New chat to go on.",
    ];
    return notes.filter(Boolean).join(" ");
  }

  #figure(name, value, digits) {
    this.#parts[name].textContent = Number.isFinite(value) ? value.toFixed(digits) : "–";
  }
}
