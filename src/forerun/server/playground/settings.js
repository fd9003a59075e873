// The settings: what was typed, what is the matter with it, and the request that it makes.

import { $, make } from "./dom.js";
import { changed, state } from "./state.js";

const inputs = $("settings").elements;
// A number input would drop what it cannot read in silence, and so take "0,7" for 7.
const NUMBERS = {
  temperature: [/^(\d+[.,]?\d*|[.,]\d+)$/, 0, 100, "Temperature must be a number from 0 to 100, such as 0.7."],
  seed: [/^\d+$/, 0, Number.MAX_SAFE_INTEGER, "Seed must be a whole number of up to 15 digits."],
  max_tokens: [/^\d+$/, 1, 1e9, "Most tokens must be a whole number from 1 to a billion, in digits only."],
};
let server = null;

/** Undefined if the field is empty, and NaN if it is wrong. */
function numberIn(name) {
  const [form, least, most] = NUMBERS[name];
  const text = state.settings[name].normalize("NFKC").trim(); // East Asian keyboards type wide digits.
  if (!text) return undefined;
  const value = Number(text.replace(",", "."));
  return form.test(text) && least <= value && value <= most ? value : NaN;
}

const wrongFields = () => Object.keys(NUMBERS).filter((name) => Number.isNaN(numberIn(name)));

export const isGreedy = () => (numberIn("temperature") ?? server?.temperature) === 0;

/** Leads to the first wrong field, if there is one. */
export function checkSettings() {
  const [wrong] = wrongFields();
  if (!wrong) return true;
  $("options").open = true;
  inputs[wrong].focus();
  return false;
}

/** A switch that is on is left to the server, since asking for it would overrule the server's flags. */
export function request(messages, speculate = state.settings.speculate) {
  const { system, thinking } = state.settings;
  return {
    model: server.model,
    messages: [...(system.trim() ? [{ role: "system", content: system }] : []), ...messages],
    ...Object.fromEntries(Object.keys(NUMBERS).map((name) => [name, numberIn(name)])),
    ...(thinking ? {} : { thinking }),
    ...(speculate ? {} : { speculate }),
  };
}

export function useDefaultsOf(status) {
  server = status;
  inputs.temperature.placeholder = server.temperature;
  inputs.speculate.disabled = !server.speculates;
  show();
}

function show() {
  const [wrong, temperature, seed] = [wrongFields(), numberIn("temperature"), numberIn("seed")];
  for (const name in NUMBERS) inputs[name].ariaInvalid = wrong.includes(name);
  const remarks = [
    state.settings.temperature.includes(",") && temperature >= 0 && `The temperature is read as ${temperature}.`,
    seed >= 0 && isGreedy() && "The seed changes nothing while the temperature is 0. Raise the temperature to sample.",
    server?.speculates === false && "This server does not speculate, so nothing is guessed.",
  ];
  $("hints").replaceChildren(
    ...wrong.map((name) => make("p", { className: "wrong", textContent: NUMBERS[name][3] })),
    ...remarks.filter(Boolean).map((textContent) => make("p", { textContent })),
  );
  // Settings outlive a reload, so those that change a reply stay in sight while the form is closed.
  const chosen = [
    temperature >= 0 && `temperature ${temperature}`,
    seed >= 0 && `seed ${seed}`,
    state.settings.system.trim() && "a system prompt",
    !state.settings.thinking && "no thinking",
    !state.settings.speculate && "plain chat",
  ].filter(Boolean);
  $("chosen").textContent = chosen.length ? `: ${chosen.join(", ")}` : "";
}

const valueOf = (input) => (input.type === "checkbox" ? "checked" : "value");

for (const input of inputs) input[valueOf(input)] = state.settings[input.name];
show();
$("settings").oninput = ({ target }) => {
  state.settings[target.name] = target[valueOf(target)];
  changed();
  show();
};
