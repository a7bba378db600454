import { bisectLeft, bisectRight } from "d3-array";
import type { Track } from "../data/track";
import type { Keys } from "../hooks";
import { type Axis, middleOf, type View, WHOLE } from "./axis";

export interface Steering {
  track: Track;
  axis: Axis;
  view: View;
  moment: number;
  setView: (view: View) => void;
  select: (moment: number) => void;
}

const STRIDES_IN_VIEW = 100;

/** About the chosen moment, if that is in view. */
export function zoomBy({ axis, view: [from, to], moment, setView }: Steering, factor: number) {
  const chosen = middleOf(axis, moment);
  const centre = from <= chosen && chosen <= to ? chosen : (from + to) / 2;
  setView([centre - (centre - from) / factor, centre + (to - centre) / factor]);
}

export function chartKeys(steering: Steering): Keys {
  const { track, axis, view, moment, setView } = steering;
  const span = view[1] - view[0];
  const select = (it: number) => steering.select(Math.min(Math.max(it, 0), track.moments - 1));
  const pan = (share: number) => setView([view[0] + share * span, view[1] + share * span]);
  const stride = (sign: number) => (event: KeyboardEvent) => {
    const ahead = axis.firstFrom(axis.positionOf(moment) + (sign * span) / STRIDES_IN_VIEW);
    select(moment + sign * (event.shiftKey ? 1 : Math.max(sign * (ahead - moment), 1)));
  };
  const peakOfStep = (offset: number) => () => {
    const step = (track.stepAt(moment) ?? Number.NaN) + offset;
    if (step >= 1 && step <= track.device.steps) {
      select(track.live.highestIn(...track.spanOfStep(step)));
    }
  };
  const { failure } = track.columns;
  const failureAt = (at: number) => failure.length && select(failure.at(at % failure.length) ?? 0);
  return {
    ArrowLeft: stride(-1),
    ArrowRight: stride(1),
    "+": () => zoomBy(steering, 2),
    "=": () => zoomBy(steering, 2),
    "-": () => zoomBy(steering, 1 / 2),
    "0": () => setView(WHOLE),
    a: () => pan(-1 / 4),
    d: () => pan(1 / 4),
    p: () => select(track.peak),
    "[": peakOfStep(-1),
    "]": peakOfStep(1),
    o: () => failureAt(bisectRight(failure, moment)),
    O: () => failureAt(bisectLeft(failure, moment) - 1),
  };
}
