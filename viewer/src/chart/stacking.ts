import type { Curve } from "../data/curve";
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
  /** The sum of the bands. */
  curve: Curve;
  /** The one band that is drawn, if the others are left out. */
  alone?: number;
  /** The bytes of each band at a moment. */
  bytesAt(moment: number): Float64Array;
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

const CHANGES_PER_SUBTOTAL = 256;
const known = new WeakMap<Track, Partial<Record<Grouping, Stacking>>>();

export function stackingOf(track: Track, grouping: Grouping): Stacking {
  const own = known.get(track) ?? {};
  known.set(track, own);
  own[grouping] ??= stacked(track, grouping);
  return own[grouping];
}

/** One pass leaves subtotals, from which any moment is a few changes away. */
function stacked(track: Track, grouping: Grouping): Stacking {
  const { bands, bandOfOrigin } = bandsOf(track, grouping);
  const { starts, bytes, origins } = track.changes;
  const add = (sums: Float64Array, start: number, stop: number) => {
    for (let at = start; at < stop; at++) sums[bandOfOrigin[origins[at]]] += bytes[at];
    return sums;
  };
  const blocks = Math.floor(bytes.length / CHANGES_PER_SUBTOTAL);
  const subtotals = new Float64Array((blocks + 1) * bands.length);
  const sums = new Float64Array(bands.length);
  for (let block = 1; block <= blocks; block++) {
    add(sums, (block - 1) * CHANGES_PER_SUBTOTAL, block * CHANGES_PER_SUBTOTAL);
    subtotals.set(sums, block * bands.length);
  }
  const bytesAt = (moment: number) => {
    const block = Math.floor(starts[moment + 1] / CHANGES_PER_SUBTOTAL);
    const subtotal = subtotals.slice(block * bands.length, (block + 1) * bands.length);
    return add(subtotal, block * CHANGES_PER_SUBTOTAL, starts[moment + 1]);
  };
  return { bands, bandOfOrigin, curve: track.live, bytesAt };
}

export function isolated(track: Track, stacking: Stacking, alone: number): Stacking {
  const curve = track.curveOf((origin) => stacking.bandOfOrigin[origin] === alone);
  const bytesAt = (moment: number) =>
    new Float64Array(stacking.bands.length).fill(curve.values[moment], alone, alone + 1);
  return { ...stacking, curve, alone, bytesAt };
}

function bandsOf(track: Track, grouping: Grouping) {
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
