/** Dragging, pinching and the wheel, through d3-zoom. */

import { select } from "d3-selection";
import { type D3ZoomEvent, zoom, zoomIdentity } from "d3-zoom";
import type { RefObject } from "preact";
import { useLayoutEffect, useMemo } from "preact/hooks";
import { type Axis, clamped, type View } from "./axis";

const CLICK_PIXELS = 4;
const MOST_OCTAVES_A_NOTCH = 0.6;

/** The wheel alone still scrolls the page. A pinch arrives as the wheel with Ctrl. */
const isZooming = (event: WheelEvent) => event.ctrlKey || event.metaKey;

function octavesOf({ deltaY, deltaMode }: WheelEvent): number {
  const octaves = -deltaY * (deltaMode ? 0.2 : 0.02);
  return Math.max(Math.min(octaves, MOST_OCTAVES_A_NOTCH), -MOST_OCTAVES_A_NOTCH);
}

export function useGestures(
  plot: RefObject<HTMLDivElement | null>,
  width: number,
  axis: Axis,
  [from, to]: View,
  setView: (view: View) => void,
) {
  const behaviour = useMemo(() => {
    const bounds: [[number, number], [number, number]] = [
      [0, 0],
      [width, 0],
    ];
    return zoom<HTMLDivElement, unknown>()
      .extent(bounds)
      .translateExtent(bounds)
      .scaleExtent([1, 1 / axis.narrowest])
      .clickDistance(CLICK_PIXELS)
      .duration(0)
      .wheelDelta(octavesOf)
      .filter((event) => (event.type === "wheel" ? isZooming(event) : !event.button));
  }, [width, axis]);

  useLayoutEffect(() => {
    if (!plot.current) return;
    const element = select(plot.current);
    const slide = (event: WheelEvent) => {
      if (isZooming(event)) return event.preventDefault();
      const sideways = event.shiftKey ? event.deltaX || event.deltaY : event.deltaX;
      if (!event.shiftKey && Math.abs(sideways) <= Math.abs(event.deltaY)) return;
      event.preventDefault();
      const shift = (sideways / width) * (to - from);
      setView(clamped(axis, [from + shift, to + shift]));
    };
    const scale = 1 / (to - from);
    behaviour.on("zoom", ({ transform, sourceEvent }: D3ZoomEvent<HTMLDivElement, unknown>) => {
      const start = transform.invertX(0) / width;
      if (sourceEvent) setView(clamped(axis, [start, start + 1 / transform.k]));
    });
    element
      .call(behaviour)
      .on("wheel.slide", slide, { passive: false })
      .property("__zoom", zoomIdentity.translate(-from * scale * width, 0).scale(scale));
  }, [plot, behaviour, width, axis, from, to, setView]);
}
