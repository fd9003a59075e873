// One reply on the page: its coloured text, its figures, and the recording that replays both.

import { chunks } from "./client.js";

export class Reply {
  element = document.getElementById("reply").content.firstElementChild.cloneNode(true);
  /** A piece for each token, `at` seconds after the first. Text released at the end has no `guessed`. */
  pieces = [];
  #stats = null;
  #ending = "";
  #shown;
  #tokens;
  #passes;

  constructor() {
    this.rewind();
  }

  /** Streams the reply to `request`, and shows it as it comes. */
  async record(request, signal) {
    let start;
    this.element.ariaBusy = "true";
    try {
      for await (const { choices, stats } of chunks(request, signal)) {
        const { delta, guessed, finish_reason } = choices[0] ?? {};
        const [text, reasoning] = [delta?.content ?? "", delta?.reasoning_content ?? ""];
        if (guessed !== undefined || text || reasoning) {
          const now = performance.now() / 1000;
          start ??= now;
          this.pieces.push({ at: now - start, text, reasoning, guessed });
        }
        if (finish_reason === "length") this.#ending = "Cut at the limit of tokens.";
        this.#stats = stats ?? this.#stats;
        this.seek(Infinity);
      }
    } catch (error) {
      this.#ending = signal.aborted ? "Stopped." : "Broken off.";
      throw error;
    } finally {
      this.element.ariaBusy = "false";
      this.seek(Infinity);
    }
  }

  /** All of the reply's "text", or of its "reasoning". */
  whole(part) {
    return this.pieces.map((piece) => piece[part]).join("");
  }

  /** Tokens a second by the server's clock, once the reply has ended. */
  get speed() {
    return (this.#stats.new_tokens - 1) / this.#stats.decode_seconds;
  }

  rewind() {
    this.#shown = this.#tokens = this.#passes = 0;
    for (const part of ["reasoning", "text"]) this.#part(part).replaceChildren();
    this.seek(0);
  }

  /** Goes forward to `clock` seconds after the first token. Returns the share that is now shown. */
  seek(clock) {
    while (this.pieces[this.#shown]?.at <= clock) this.#showNext();
    const caughtUp = this.#shown === this.pieces.length;
    const stats = caughtUp ? this.#stats : null;
    const seconds = stats?.decode_seconds ?? this.pieces[this.#shown - 1]?.at;
    const decoded = this.#tokens - 1;
    this.#figure("speed", decoded / seconds, 1);
    this.#figure("yield", decoded / (stats?.target_passes ?? this.#passes), 2);
    this.#figure("tokens", this.#tokens, 0);
    this.#figure("seconds", caughtUp ? seconds : clock, 1);
    this.#part("note").textContent = caughtUp ? this.#ending : "";
    return caughtUp ? 1 : this.#shown / this.pieces.length;
  }

  #showNext() {
    const previous = this.pieces[this.#shown - 1];
    const piece = this.pieces[this.#shown++];
    if (piece.guessed !== undefined) {
      this.#tokens++;
      // A pass ends with the token that the target supplies, so the token after it starts another.
      if (previous?.guessed === false) this.#passes++;
    }
    const kind = piece.guessed ? "guessed" : "supplied";
    for (const name of ["reasoning", "text"].filter((name) => piece[name])) {
      const part = this.#part(name);
      if (part.lastChild?.className !== kind) part.appendChild(document.createElement("span")).className = kind;
      part.lastChild.append(piece[name]);
    }
  }

  #figure(name, value, digits) {
    this.#part(name).textContent = Number.isFinite(value) ? value.toFixed(digits) : "–";
  }

  #part(name) {
    return this.element.querySelector(`.${name}`);
  }
}
