import type { TargetedPointerEvent } from "preact";
import { useMemo, useRef } from "preact/hooks";
import { percent } from "../format";
import { middleOf, type View, WHOLE } from "./axis";
import type { Steering } from "./keys";
import { columnsIn, Raster } from "./Raster";
import { highestOf, sampleOf } from "./sample";
import type { Stacking } from "./stacking";

const HEIGHT = 30;
const GRIP_PIXELS = 6;

type Pointing = TargetedPointerEvent<HTMLDivElement>;

interface Props extends Steering {
  stacking: Stacking;
  width: number;
}

/** The whole run. Dragging moves the view or one of its ends, or draws a new one. */
export function Minimap({ track, stacking, axis, view, moment, setView, width }: Props) {
  const picture = useMemo(() => {
    const sample = sampleOf(track, stacking, axis, WHOLE, columnsIn(width));
    const topBytes = highestOf(sample);
    return { bands: stacking.bands, sample, ribbons: [], topBytes };
  }, [track, stacking, axis, width]);
  const drag = useRef<(position: number) => View>(null);
  const [from, to] = view;
  const positionOf = ({ clientX, currentTarget }: Pointing) =>
    Math.min(Math.max((clientX - currentTarget.getBoundingClientRect().left) / width, 0), 1);

  function begin(event: Pointing) {
    const start = positionOf(event);
    const isNear = (a: number, b: number) => Math.abs(a - b) * width < GRIP_PIXELS;
    const between = (fixed: number) => (it: number) =>
      [Math.min(fixed, it), Math.max(fixed, it)] as const;
    const centred: View = [start - (to - from) / 2, start + (to - from) / 2];
    const hasGrips = (to - from) * width > 3 * GRIP_PIXELS;
    const isInside = (from < start && start < to) || isNear(start, from);
    event.currentTarget.setPointerCapture(event.pointerId);
    if (hasGrips && isNear(start, from)) drag.current = between(to);
    else if (hasGrips && isNear(start, to)) drag.current = between(from);
    else if (isInside && to - from < 1) drag.current = (it) => [from + it - start, to + it - start];
    else {
      drag.current = (it) => (isNear(it, start) ? centred : between(start)(it));
      setView(centred);
    }
  }

  return (
    <div
      class="minimap"
      style={{ height: `${HEIGHT}px` }}
      title="Drag to choose what the chart shows"
      onPointerDown={begin}
      onPointerMove={(event) => drag.current && setView(drag.current(positionOf(event)))}
      onLostPointerCapture={() => {
        drag.current = null;
      }}
    >
      <Raster picture={picture} height={HEIGHT} />
      <div class="window" style={{ left: percent(from), width: percent(to - from) }} />
      <div class="cursor" style={{ left: percent(middleOf(axis, moment)) }} />
    </div>
  );
}
