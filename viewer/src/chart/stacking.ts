import type { Track } from "../data/track";
import type { Grouping } from "../data/types";
import { spaced } from "../format";

export interface Band {
  name: string;
  colour: string;
}

/** The bands of a chart, from the bottom. */
export interface Stacking {
  bands: Band[];
  bandOfOrigin: Uint8Array;
}

const NAMED_BAND_COLOURS = [
  "parameter",
  "activation",
  "gradient",
  "optimizer_state",
  "input",
  "recomputed",
  "buffer",
  "autograd_detail",
  "temporary",
];

export function groupingsOf({ tables }: Track): Grouping[] {
  const named = (["module", "line"] as const).filter((it) => tables[`by_${it}`].names.length);
  return ["category", ...named];
}

export function stackingOf(track: Track, grouping: Grouping): Stacking {
  const { categories } = track.device;
  if (grouping === "category" || !groupingsOf(track).includes(grouping)) {
    const used = categories.filter((it) => track.origins.some((own) => own.category === it));
    return {
      bands: used.map(({ key, colour }) => ({ name: spaced(key), colour })),
      bandOfOrigin: Uint8Array.from(track.origins, ({ category }) => used.indexOf(category)),
    };
  }
  const colourOf = (key: string) => categories.find((it) => it.key === key)?.colour ?? "";
  const { names, numbers } = track.tables[`by_${grouping}`];
  const bands = names.map((name, at) => ({ name, colour: colourOf(NAMED_BAND_COLOURS[at]) }));
  if (numbers.includes(names.length)) bands.push({ name: "the rest", colour: colourOf("unknown") });
  return { bands, bandOfOrigin: Uint8Array.from(numbers) };
}
