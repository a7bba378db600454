/** The caching allocator's segments at one moment, and what lies in them. */

import { bisectRight, max, sum } from "d3-array";
import { useMemo } from "preact/hooks";
import type { Track } from "../data/track";
import { count, joined, percent, plural, size, spaced } from "../format";
import { type Field, Table } from "../Table";
import { Size } from "../widgets";

/** The allocator rounds every request up to this. */
const GRANULE = 512;
const LEAST_BLOCK_SHARE = 0.001;

interface Segment {
  address: number;
  bytes: number;
  isSmall: boolean;
  /** By address. */
  rows: number[];
  freeBytes: number;
  gapBytes: number;
}

export const hasSegments = (track: Track) => track.columns.segment_birth.length > 0;

function segmentsAt(track: Track, moment: number): Segment[] {
  const { address, nbytes, ...columns } = track.columns;
  const alive = track.aliveAt(moment).sort((a, b) => address[a] - address[b]);
  const starts = alive.map((row) => address[row]);
  const segments: Segment[] = [];
  columns.segment_address.forEach((start, at) => {
    if (columns.segment_birth[at] > moment || columns.segment_death[at] <= moment) return;
    const bytes = columns.segment_nbytes[at];
    const rows = alive.slice(
      bisectRight(starts, start - 1),
      bisectRight(starts, start + bytes - 1),
    );
    const ends = [
      start,
      ...rows.map((it) => address[it] + GRANULE * Math.ceil(nbytes[it] / GRANULE)),
    ];
    const gaps = ends.map((end, next) => Math.max((address[rows[next]] ?? start + bytes) - end, 0));
    const isSmall = columns.segment_is_small[at] > 0;
    const free = { freeBytes: sum(gaps), gapBytes: max(gaps) ?? 0 };
    segments.push({ address: start, bytes, isSmall, rows, ...free });
  });
  return segments;
}

function Layout({ track, segment }: { track: Track; segment: Segment }) {
  const { address, nbytes } = track.columns;
  let drawnTo = -1;
  const blocks = segment.rows.map((row) => {
    const left = (address[row] - segment.address) / segment.bytes;
    const width = nbytes[row] / segment.bytes;
    if (left + width <= drawnTo) return null;
    drawnTo = left + Math.max(width, LEAST_BLOCK_SHARE);
    const { category, site, owner } = track.originOf(row);
    return (
      <span
        key={row}
        title={joined([size(nbytes[row]), spaced(category.key), owner.module, site.where])}
        class={width > 4 * LEAST_BLOCK_SHARE ? "edged" : ""}
        style={{ left: percent(left), width: percent(width), background: category.colour }}
      />
    );
  });
  return <span class="segment">{blocks}</span>;
}

const sized = (title: string, value: (it: Segment) => number): Field<Segment> => ({
  title,
  kind: "number",
  value,
  cell: (it) => <Size bytes={value(it)} />,
});

const fieldsOf = (track: Track): Field<Segment>[] => [
  {
    title: "Address",
    value: (it) => it.address,
    cell: (it) => <code>0x{it.address.toString(16)}</code>,
  },
  { title: "Pool", value: (it) => (it.isSmall ? "small" : "large") },
  sized("Size", (it) => it.bytes),
  sized("Free", (it) => it.freeBytes),
  sized("Largest gap", (it) => it.gapBytes),
  {
    title: "Blocks",
    kind: "number",
    value: (it) => it.rows.length,
    cell: (it) => count(it.rows.length),
  },
  {
    title: "Layout",
    kind: "wide",
    value: (it) => it.freeBytes / it.bytes,
    cell: (it) => <Layout track={track} segment={it} />,
  },
];

export function Segments({ track, moment }: { track: Track; moment: number }) {
  const segments = useMemo(() => segmentsAt(track, moment), [track, moment]);
  const fields = useMemo(() => fieldsOf(track), [track]);
  return (
    <>
      <p class="segments-total">
        <Size bytes={sum(segments, (it) => it.bytes)} /> is reserved in{" "}
        {plural(segments.length, "segment")}. <Size bytes={sum(segments, (it) => it.freeBytes)} />{" "}
        of it is free, at most <Size bytes={max(segments, (it) => it.gapBytes) ?? 0} /> in one
        piece.
      </p>
      <Table label="Segments" fields={fields} rows={segments} sortedBy="Free" pageRows={30} />
    </>
  );
}
