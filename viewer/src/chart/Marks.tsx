/** What is drawn over the stacked bands: scale, ceilings, the peak, failures and the cursor. */

import type { Selection, Track } from "../data/track";
import { size } from "../format";
import { type Axis, byteTicks, middleOf, type View } from "./axis";
import type { Picture } from "./paint";
import type { Stacking } from "./stacking";

const LABEL_ROOM = 130;

/** A chart's plot, and how moments and bytes map to its pixels. */
export interface Plot {
  track: Track;
  stacking: Stacking;
  axis: Axis;
  view: View;
  picture: Picture;
  width: number;
  height: number;
}

export const xOf = ({ view: [from, to], width }: Plot, position: number) =>
  ((position - from) / (to - from)) * width;
export const xOfMoment = (plot: Plot, moment: number) => xOf(plot, middleOf(plot.axis, moment));
const yOf = ({ picture, height }: Plot, bytes: number) =>
  height * (1 - Math.min(bytes / picture.topBytes, 1));
const isInside = ({ width }: Plot, x: number) => x >= 0 && x <= width;

export const Grid = ({ plot }: { plot: Plot }) => (
  <svg aria-hidden="true">
    {byteTicks(plot.picture.topBytes, plot.height / 55).map(([bytes, label]) => (
      <g key={bytes} transform={`translate(0 ${Math.round(yOf(plot, bytes)) - 0.5})`}>
        <line class="grid" x2={plot.width} />
        <text x={-8} dy="0.32em" text-anchor="end">
          {label}
        </text>
      </g>
    ))}
  </svg>
);

interface Props {
  plot: Plot;
  selection: Selection;
  showsReserved: boolean;
}

export function Marks({ plot, selection, showsReserved }: Props) {
  const { device } = plot.track;
  const isWhole = plot.stacking.alone === undefined;
  const ceilings = Object.entries(device.ceilings).map(([name, bytes], at) => (
    <Ceiling key={name} plot={plot} label={`${name} ${size(bytes)}`} bytes={bytes} at={at} />
  ));
  return (
    <svg aria-hidden="true">
      {isWhole && showsReserved && <Reserved plot={plot} />}
      {isWhole && ceilings}
      {selection.row !== undefined && <Lifetime plot={plot} row={selection.row} />}
      <Cursor plot={plot} moment={selection.moment} />
      <Failures plot={plot} />
      {isWhole && <Peak plot={plot} />}
    </svg>
  );
}

/** Under the chart, so that it shows for an allocation of any size. */
function Lifetime({ plot, row }: { plot: Plot; row: number }) {
  const { birth, lifetime } = plot.track.columns;
  const [left, right] = [birth[row], birth[row] + lifetime[row]].map((moment) =>
    Math.min(Math.max(xOf(plot, plot.axis.positionOf(moment)), 0), plot.width),
  );
  return <path class="lifetime" d={`M${left},${plot.height}H${right}`} />;
}

/** It is a frame around the moment, since a line on it would hide a spike. */
function Cursor({ plot, moment }: { plot: Plot; moment: number }) {
  const x = xOfMoment(plot, moment);
  if (!isInside(plot, x)) return null;
  const y = yOf(plot, plot.stacking.curve.values[moment]) - 2;
  return (
    <g class="cursor" transform={`translate(${Math.round(x)} 0)`}>
      <line y2={y} />
      <rect x={-3.5} y={y} width={7} height={plot.height - y} rx={2} />
    </g>
  );
}

function Reserved({ plot }: { plot: Plot }) {
  const { reservedBytes } = plot.picture.sample;
  if (!reservedBytes.length) return null;
  const stairs = reservedBytes.map((bytes, column) =>
    column && bytes !== reservedBytes[column - 1]
      ? `H${(column * plot.width) / reservedBytes.length}V${yOf(plot, bytes)}`
      : "",
  );
  const d = `M0,${yOf(plot, reservedBytes[0])}${stairs.join("")}H${plot.width}`;
  return <path class="reserved" d={d} />;
}

interface CeilingProps {
  plot: Plot;
  label: string;
  bytes: number;
  at: number;
}

function Ceiling({ plot, label, bytes, at }: CeilingProps) {
  const isDrawn = bytes <= plot.picture.topBytes;
  const isRight = middleOf(plot.axis, plot.track.peak) < 0.5; // Away from the peak's label.
  const inset = 4 + LABEL_ROOM * at;
  return (
    <g class="ceiling" transform={`translate(0 ${yOf(plot, bytes)})`}>
      {isDrawn && <line x2={plot.width} />}
      <text
        class={isDrawn ? "alarm" : ""}
        x={isRight ? plot.width - inset : inset}
        y={-5}
        text-anchor={isRight ? "end" : "start"}
      >
        {isDrawn ? label : `${label} ↑`}
      </text>
    </g>
  );
}

function Peak({ plot }: { plot: Plot }) {
  const { peak, liveBytes } = plot.track;
  const x = xOfMoment(plot, peak);
  if (!isInside(plot, x)) return null;
  const y = yOf(plot, liveBytes[peak]);
  const isLeft = x > plot.width - LABEL_ROOM;
  return (
    <g class="peak" transform={`translate(${x} ${y})`}>
      <path d="M0,-2l-5,-8h10z" />
      <text x={isLeft ? -9 : 9} y={-5} text-anchor={isLeft ? "end" : "start"}>
        peak
      </text>
    </g>
  );
}

/** Each is a bar as high as its request. Of those that would overlap, the last is drawn. */
function Failures({ plot }: { plot: Plot }) {
  const { track, axis, view } = plot;
  const [first, last] = view.map(axis.firstFrom);
  const byPlace = new Map<number, number>();
  track.columns.failure.forEach((moment, at) => {
    if (moment >= first - 1 && moment < last) byPlace.set(xOfMoment(plot, moment) >> 3, at);
  });
  return [...byPlace.values()].map((at) => {
    const { live_bytes, requested_bytes } = track.device.summary.ooms[at];
    const x = xOfMoment(plot, track.columns.failure[at]);
    const top = yOf(plot, live_bytes + requested_bytes);
    return (
      isInside(plot, x) && (
        <g key={at} class="failure" transform={`translate(${x} 0)`}>
          <path class="stem" d={`M0,${plot.height}V-4`} />
          {plot.stacking.alone === undefined && (
            <path class="request" d={`M0,${yOf(plot, live_bytes)}V${top}`} />
          )}
          <path d="M-4,-15l8,8m0,-8l-8,8" />
        </g>
      )
    );
  });
}
