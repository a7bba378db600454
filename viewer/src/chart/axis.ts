/** Where moments lie along a chart. A position runs from 0 to 1 over the whole run. */

import { bisectLeft, ticks } from "d3-array";
import type { Track } from "../data/track";
import { byteUnit, count } from "../format";

export type AxisName = "traffic" | "time";
export type View = readonly [from: number, to: number];
export const WHOLE: View = [0, 1];

export interface Axis {
  /** Where a moment starts. The one after the last is at 1. */
  positionOf(moment: number): number;
  /** The first moment that does not start before a position. */
  firstFrom(position: number): number;
  /** The span of the closest view. */
  narrowest: number;
  /** Positions and their labels. */
  ticksIn(view: View, wanted: number): [number, string][];
}

const LEAST_MOMENTS = 8;
const LEAST_SHARE_OF_MEAN = 0.1;
/** The last moment gets this much more, since a failure often ends the run. */
const END_SHARE = 0.01;

export const axisOf = (track: Track, name: AxisName) =>
  name === "time" && track.hasTimes ? timeAxis(track) : trafficAxis(track);

function axisOver(starts: Float64Array, length: number, leastLength: number) {
  return {
    positionOf: (moment: number) => (moment < starts.length ? starts[moment] / length : 1),
    firstFrom: (position: number) => bisectLeft(starts, position * length),
    narrowest: Math.min((LEAST_MOMENTS * leastLength) / length, 1),
  };
}

function timeAxis({ columns: { time_us }, moments }: Track): Axis {
  const length = time_us[moments - 1] * (1 + END_SHARE);
  return {
    ...axisOver(time_us, length, 1),
    ticksIn: ([from, to], wanted) => {
      const marks = ticks(from * length, to * length, wanted);
      return marks.map((it) => [it / length, timeLabel(it, marks[1] - marks[0], length)]);
    },
  };
}

/**
 * A moment is as wide as the bytes that come or go at its two ends, as in memfit.report.moments.
 * Pauses then take no room, and neither do an optimizer's thousands of scalars.
 */
function trafficAxis({ liveBytes, moments, hasTimes, columns: { time_us } }: Track): Axis {
  let traffic = 0;
  for (let at = 1; at < moments; at++) traffic += Math.abs(liveBytes[at] - liveBytes[at - 1]);
  const least = (LEAST_SHARE_OF_MEAN * 2 * traffic) / moments || 1;
  const starts = new Float64Array(moments);
  let length = 0;
  for (let at = 0, before = 0; at < moments; at++) {
    const after = at + 1 < moments ? Math.abs(liveBytes[at + 1] - liveBytes[at]) : 0;
    starts[at] = length;
    length += least + before + after;
    before = after;
  }
  const axis = axisOver(starts, length * (1 + END_SHARE), least);
  const ticksIn: Axis["ticksIn"] = ([from, to], wanted) => {
    const positions = ticks(from, to, wanted).filter((it) => it < 1);
    const marked = positions.map((it) => Math.max(axis.firstFrom(it) - 1, 0));
    const step = (time_us[marked[marked.length - 1]] - time_us[marked[0]]) / marked.length / 10;
    const label = (it: number) =>
      hasTimes ? timeLabel(time_us[it], step, time_us[moments - 1]) : `event ${count(it)}`;
    return positions.map((it, at) => [it, label(marked[at])]);
  };
  return { ...axis, ticksIn };
}

/** With as many decimals as tell it from one that is `step` away. All are in microseconds. */
function timeLabel(time: number, step: number, length: number): string {
  const [scale, unit] = length < 2e6 ? [1e3, "ms"] : [1e6, "s"];
  const decimals = Math.max(Math.ceil(-Math.log10(Math.max(step || 1, 1) / scale) - 1e-9), 0);
  return `${(time / scale).toFixed(decimals)} ${unit}`;
}

export const middleOf = (axis: Axis, moment: number) =>
  (axis.positionOf(moment) + axis.positionOf(moment + 1)) / 2;

/** The nearest view that lies within the run, and is not too narrow. */
export function clamped(axis: Axis, [from, to]: View): View {
  const span = Math.min(Math.max(to - from, axis.narrowest), 1);
  const start = Math.min(Math.max((from + to - span) / 2, 0), 1 - span);
  return [start, start + span];
}

export function byteTicks(topBytes: number, wanted: number): [number, string][] {
  const unit = byteUnit(topBytes / 2);
  return ticks(0, topBytes / unit.bytes, wanted).map((mark) => [
    mark * unit.bytes,
    mark ? `${mark} ${unit.name}` : "0",
  ]);
}
