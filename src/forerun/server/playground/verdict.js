// What a race has shown. It claims a speed-up only where the guesses earned it.

import { reasoningOf, textOf } from "./recording.js";

const FEWEST_TOKENS = 16; // In a shorter reply, one slow pass decides the ratio.

export const isFinished = (race) => Boolean(race?.plain.stats && race.speculative.stats && race.alone !== null);

export function verdict(race) {
  if (!isFinished(race)) return { detail: "The race did not finish." };
  const place = firstDifference(race);
  const detail = speed(race) + (race.seed === null ? "" : ` The seed was ${race.seed}.`);
  return place
    ? { outcome: "unequal", headline: `The texts differ from ${place}.`, detail }
    : { outcome: "equal", headline: "Both texts are equal.", detail };
}

function firstDifference({ plain, speculative }) {
  for (const [read, suffix] of [[reasoningOf, " of the thinking"], [textOf, ""]]) {
    if (read(plain) === read(speculative)) continue;
    const [one, other] = [[...read(plain)], [...read(speculative)]];
    let same = 0;
    while (one[same] === other[same]) same++;
    return `character ${same + 1}${suffix}`;
  }
}

function speed({ plain: { stats: plain }, speculative: { stats: speculative }, alone }) {
  if (Math.min(plain.new_tokens, speculative.new_tokens) < FEWEST_TOKENS) {
    return `The reply has under ${FEWEST_TOKENS} tokens, so there is nothing to compare.`;
  }
  const passes = `${speculative.target_passes} passes in place of ${plain.target_passes}`;
  const took = speculative.accepted ? `Speculation took ${passes}.` : "No guess was right.";
  if (!alone) return `${took} Other requests shared the server, so the speeds cannot be compared. Race again.`;
  if (!speculative.drafted) return "Nothing was guessed, so there is nothing to compare.";
  if (!speculative.accepted) return "No guess was right, so there is nothing to compare.";
  const gain = (cost) => (plain[cost] / (plain.new_tokens - 1)) / (speculative[cost] / (speculative.new_tokens - 1));
  // A pass with guesses costs at least as much as a plain one, so the saved passes bound the speed-up.
  if (!(gain("decode_seconds") <= gain("target_passes"))) {
    return `${took} Something else slowed the plain run, so the speeds cannot be compared. Race again.`;
  }
  return `Speculation decoded ${gain("decode_seconds").toFixed(2)} times as fast, in ${passes}.`;
}
