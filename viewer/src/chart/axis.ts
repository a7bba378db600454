/** Where moments lie along a chart. A position runs from 0 to 1 over the whole run. */

import { bisectLeft, ticks } from "d3-array";
import type { Track } from "../data/track";
import { byteUnit, count } from "../format";

export type AxisName = "events" | "time";
export type View = readonly [from: number, to: number];
export const WHOLE: View = [0, 1];

const LEAST_UNITS = 8;

export interface Axis {
  name: AxisName;
  /** Where a moment starts. The one after the last is at 1. */
  positionOf(moment: number): number;
  /** The first moment that does not start before a position. */
  firstFrom(position: number): number;
  /** How many events, or microseconds, the whole axis has. */
  units: number;
  label(units: number, step: number): string;
}

export function axisOf(track: Track, name: AxisName): Axis {
  const { moments } = track;
  if (name === "events" || !track.hasTimes) {
    return {
      name: "events",
      positionOf: (moment) => moment / moments,
      firstFrom: (position) => Math.min(Math.ceil(position * moments), moments),
      units: moments,
      label: count,
    };
  }
  const times = track.columns.time_us;
  const units = Math.ceil(times[moments - 1] * 1.005); // The last moment needs a width too.
  return {
    name,
    positionOf: (moment) => (moment < moments ? times[moment] / units : 1),
    firstFrom: (position) => bisectLeft(times, position * units),
    units,
    label: (microseconds, step) => {
      const [scale, unit] = units < 2e6 ? [1e3, "ms"] : [1e6, "s"];
      const decimals = Math.max(Math.ceil(-Math.log10(step / scale) - 1e-9), 0);
      return `${(microseconds / scale).toFixed(decimals)} ${unit}`;
    },
  };
}

export const middleOf = (axis: Axis, moment: number) =>
  (axis.positionOf(moment) + axis.positionOf(moment + 1)) / 2;

export const narrowest = (axis: Axis) => Math.min(LEAST_UNITS / axis.units, 1);

/** The nearest view that lies within the run, and is not too narrow. */
export function clamped(axis: Axis, [from, to]: View): View {
  const span = Math.min(Math.max(to - from, narrowest(axis)), 1);
  const start = Math.min(Math.max((from + to - span) / 2, 0), 1 - span);
  return [start, start + span];
}

export function ticksIn(axis: Axis, [from, to]: View, wanted: number): [number, string][] {
  const marks = ticks(from * axis.units, to * axis.units, wanted).filter(Number.isInteger);
  const step = marks.length > 1 ? marks[1] - marks[0] : 1;
  return marks.map((mark) => [mark / axis.units, axis.label(mark, step)]);
}

export function byteTicks(topBytes: number, wanted: number): [number, string][] {
  const unit = byteUnit(topBytes / 2);
  return ticks(0, topBytes / unit.bytes, wanted).map((mark) => [
    mark * unit.bytes,
    mark ? `${mark} ${unit.name}` : "0",
  ]);
}
