import { useCallback, useLayoutEffect, useMemo, useState } from "preact/hooks";
import type { Selection, Track } from "../data/track";
import { size } from "../format";
import { useKeys, useWidth } from "../hooks";
import { type Axis, axisOf, clamped, middleOf, type View, WHOLE } from "./axis";
import { useGestures } from "./gestures";
import { chartKeys, type Steering, zoomBy } from "./keys";
import { Legend } from "./Legend";
import { Grid, Marks, type Plot } from "./Marks";
import { Minimap } from "./Minimap";
import { HEADROOM, type Options } from "./options";
import { columnsIn, Raster } from "./Raster";
import { Phases, Scale, Steps } from "./Strips";
import { highestOf, ribbonsOf, sampleOf } from "./sample";
import { isolated, type Stacking, stackingOf } from "./stacking";
import { type Pointer, pointedAt, Tooltip } from "./Tooltip";

interface Props {
  track: Track;
  options: Options;
  topBytes: number;
  height: number;
  selection: Selection;
  onSelect: (selection: Selection) => void;
  /** Of two charts, one has the keys. */
  hasKeys: boolean;
}

const LEAST_RIBBON_PIXELS = 3;

/** A view holds for one axis, and follows a moment that is chosen outside it. */
function useView(axis: Axis, selection: Selection) {
  const [state, setState] = useState({ axis, view: WHOLE });
  const setView = useCallback((it: View) => setState({ axis, view: clamped(axis, it) }), [axis]);
  const view = state.axis === axis ? state.view : WHOLE;
  // Only a new selection counts, or panning away from it would bring it back.
  useLayoutEffect(() => {
    const { moment } = selection;
    if (axis.positionOf(moment + 1) >= view[0] && axis.positionOf(moment) <= view[1]) return;
    const [middle, half] = [middleOf(axis, moment), (view[1] - view[0]) / 2];
    setView([middle - half, middle + half]);
  }, [selection]);
  return [view, setView] as const;
}

/** One band can be drawn alone, to its own scale, where its allocations are large enough to see. */
function useIsolation(track: Track, whole: Stacking) {
  const [state, setState] = useState({ whole, shown: whole });
  const shown = state.whole === whole ? state.shown : whole;
  const toggle = (band: number) =>
    setState({ whole, shown: band === shown.alone ? whole : isolated(track, whole, band) });
  return [shown, toggle] as const;
}

export function Chart({ track, options, topBytes, height, selection, onSelect, hasKeys }: Props) {
  const [element, width] = useWidth<HTMLDivElement>();
  const axis = useMemo(() => axisOf(track, options.axisName), [track, options.axisName]);
  const whole = stackingOf(track, options.grouping);
  const [stacking, isolate] = useIsolation(track, whole);
  const [view, setView] = useView(axis, selection);
  const [pointer, setPointer] = useState<Pointer>();
  const picture = useMemo(() => {
    const sample = sampleOf(track, stacking, axis, view, columnsIn(width));
    const hasBlocks = track.device.summary.allocations !== null;
    const top = stacking.alone === undefined ? topBytes : HEADROOM * highestOf(sample);
    const leastBytes = (LEAST_RIBBON_PIXELS * top) / height;
    const ribbons = hasBlocks ? ribbonsOf(track, stacking, sample.picks, leastBytes) : [];
    return { bands: stacking.bands, sample, ribbons, topBytes: top };
  }, [track, stacking, axis, view, width, height, topBytes]);

  const { moment } = selection;
  const plot: Plot = { track, stacking, axis, view, picture, width, height };
  const select = (it: number) => onSelect({ moment: it });
  const steering: Steering = { track, axis, view, moment, setView, select };
  const keys = chartKeys(steering);
  useKeys(hasKeys ? keys : {});
  useGestures(element, width, axis, view, setView);

  function pointerOf({ clientX, clientY }: MouseEvent): Pointer {
    const { left, top } = element.current?.getBoundingClientRect() ?? new DOMRect();
    return { x: clientX - left, y: clientY - top };
  }
  function pick(event: MouseEvent) {
    const found = pointedAt(plot, pointerOf(event));
    element.current?.focus({ preventScroll: true });
    onSelect({ moment: found.moment, row: found.drawn?.row });
  }

  return (
    <div class="chart">
      <div class="plots">
        {/* biome-ignore lint/a11y/useKeyWithClickEvents: its keys work from anywhere on the page */}
        <div
          ref={element}
          class="plot"
          style={{ height: `${height}px` }}
          role="slider"
          tabIndex={0}
          aria-label={`Timeline of ${track.device.name}`}
          aria-valuemin={0}
          aria-valuemax={track.moments - 1}
          aria-valuenow={moment}
          aria-valuetext={`${size(track.liveBytes[moment])} alive`}
          onClick={pick}
          onFocus={() => hasKeys || onSelect(selection)}
          onPointerMove={(event) => setPointer(event.buttons ? undefined : pointerOf(event))}
          onPointerLeave={() => setPointer(undefined)}
        >
          <Grid plot={plot} />
          <Raster
            picture={picture}
            height={height}
            markedRow={(pointer && pointedAt(plot, pointer).drawn?.row) ?? selection.row}
          />
          <Marks plot={plot} selection={selection} showsReserved={options.showsReserved} />
          {pointer && <Tooltip plot={plot} pointer={pointer} />}
        </div>
        <Phases plot={plot} />
        <Steps plot={plot} setView={setView} />
        <Scale plot={plot} />
        <Minimap {...steering} stacking={stacking} width={width} />
        <Zoom steering={steering} />
      </div>
      <Legend
        track={track}
        stacking={whole}
        moment={moment}
        alone={stacking.alone}
        onPick={isolate}
      />
    </div>
  );
}

function Zoom({ steering }: { steering: Steering }) {
  return (
    <div class="zoom">
      <button type="button" aria-label="Zoom out" onClick={() => zoomBy(steering, 1 / 2)}>
        −
      </button>
      <button type="button" aria-label="Zoom in" onClick={() => zoomBy(steering, 2)}>
        +
      </button>
    </div>
  );
}
