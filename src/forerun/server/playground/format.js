// What the page stores, as docs/playground.md describes it. Any change needs a new version and a migration.

const VERSION = 1;

const typed = (type) => (value) => typeof value === type;
const [string, number, boolean] = ["string", "number", "boolean"].map(typed);
const oneOf = (...values) => (value) => values.includes(value);
const orNull = (test) => (value) => value === null || test(value);
const listOf = (test) => (value) => Array.isArray(value) && value.every(test);
const having = (tests) => (value) => Object.entries(tests).every(([name, test]) => test(value?.[name]));

const recording = having({
  pieces: listOf((piece) => Array.isArray(piece) && having([number, string, string, boolean])(piece)),
  wait: number,
  seconds: number,
  stats: orNull(
    having({ new_tokens: number, target_passes: number, drafted: number, accepted: number, decode_seconds: number }),
  ),
  ending: oneOf("unsent", "open", "complete", "max_tokens", "context", "server_limit", "stopped", "broken"),
});
const turn = having({ question: string, reply: recording });
const chat = (value) => listOf(turn)(value) && value.length > 0;
const race = having({
  prompt: string,
  seed: orNull(number),
  alone: orNull(boolean),
  plain: recording,
  speculative: recording,
});
const SETTINGS = { temperature: "", seed: "", max_tokens: "512", system: "", thinking: true, speculate: true };
const settings = (value) => Object.keys(SETTINGS).every((name) => typeof value?.[name] === typeof SETTINGS[name]);

/** Each field's test, and its value in a new tab. */
const FIELDS = {
  mode: [oneOf("chat", "race"), "chat"],
  draft: [string, ""],
  settings: [settings, SETTINGS],
  chat: [listOf(turn), []],
  earlier: [listOf(chat), []],
  race: [orNull(race), null],
  unread: [orNull(string), null],
};

/** Takes all that is sound. If anything is not, the whole text is kept as `unread`. */
export function parse(text) {
  let stored = {};
  try {
    const value = JSON.parse(text);
    if (value.version === VERSION) stored = value;
  } catch {
    // Every field then fails its test.
  }
  const state = { version: VERSION };
  let whole = true;
  for (const [name, [test, empty]] of Object.entries(FIELDS)) {
    state[name] = test(stored[name]) ? stored[name] : empty;
    whole &&= test(stored[name]);
  }
  if (Array.isArray(stored.chat)) state.chat = stored.chat.filter(turn);
  if (Array.isArray(stored.earlier)) state.earlier = stored.earlier.filter(chat);
  if (!whole) state.unread = text;
  for (const reply of [state.chat.at(-1)?.reply, state.race?.plain, state.race?.speculative]) {
    if (reply?.ending === "open") reply.ending = "broken";
  }
  return state;
}
