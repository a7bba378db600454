import { sum } from "d3-array";
import type { Part } from "../data/owners";
import type { Track } from "../data/track";
import { wordsOf } from "./fields";

/** The allocations that have every word of the query, in their origin or in their shape. */
export function matching(track: Track, parts: Part[], query: string): Part[] {
  const words = query.toLowerCase().split(/\s+/).filter(Boolean);
  if (!words.length) return parts;
  const shapes = track.tables.shapes.map((it) => it?.toLowerCase() ?? "");
  const { shape, nbytes } = track.columns;
  return parts
    .map((part) => {
      const own = wordsOf(track, part);
      const missing = words.filter((word) => !own.includes(word));
      const rows = part.rows.filter((row) =>
        missing.every((it) => shapes[shape[row]].includes(it)),
      );
      return { ...part, rows, bytes: sum(rows, (row) => nbytes[row]) };
    })
    .filter((part) => part.rows.length)
    .sort((a, b) => b.bytes - a.bytes);
}
