import { duration, joined, size, what, when } from "../format";
import { bufferText, lifetimeText } from "../moment/fields";
import { Swatch } from "../widgets";
import { type Plot, xOfMoment } from "./Marks";
import { hit } from "./paint";

export interface Pointer {
  x: number;
  y: number;
}

const SNAP_PIXELS = 4;

/** The moment of the pointer's column, or a failure or the peak that is right beside it. */
export function pointedAt(plot: Plot, { x, y }: Pointer) {
  const { track, picture, width, height } = plot;
  const { picks } = picture.sample;
  const column = Math.min(Math.max(Math.floor((x / width) * picks.length), 0), picks.length - 1);
  const isNear = (moment: number) => Math.abs(xOfMoment(plot, moment) - x) <= SNAP_PIXELS;
  const peaks = plot.stacking.alone === undefined ? [track.peak] : [];
  const landmark = track.columns.failure.findLast(isNear) ?? peaks.find(isNear);
  const drawn = hit(picture, column, (1 - y / height) * picture.topBytes);
  return { moment: landmark ?? picks[column], drawn };
}

export function Tooltip({ plot, pointer }: { plot: Plot; pointer: Pointer }) {
  const { track, picture, width } = plot;
  const { moment, drawn } = pointedAt(plot, pointer);
  const failure = track.device.summary.ooms[track.columns.failure.indexOf(moment)];
  const time = track.hasTimes && duration(track.columns.time_us[moment]);
  const side =
    pointer.x > width / 2
      ? { right: `${width - pointer.x + 14}px` }
      : { left: `${pointer.x + 14}px` };
  return (
    <>
      <div class="hairline" style={{ left: `${pointer.x}px` }} />
      <div class="tooltip" role="tooltip" style={{ ...side, top: `${pointer.y}px` }}>
        <p>
          <b>{size(track.liveBytes[moment])}</b> {joined([when(track.placeAt(moment)), time])}
        </p>
        {failure && <p class="alarm">A request for {size(failure.requested_bytes)} failed</p>}
        {drawn && (
          <p>
            <Swatch colour={picture.bands[drawn.band].colour} />
            {picture.bands[drawn.band].name}: {size(drawn.bandBytes)}
          </p>
        )}
        {drawn?.row !== undefined && <OneAllocation plot={plot} row={drawn.row} />}
      </div>
    </>
  );
}

function OneAllocation({ plot: { track }, row }: { plot: Plot; row: number }) {
  const { site, owner } = track.originOf(row);
  const operator = site.operator ?? site.node;
  return (
    <div class="allocation">
      <p>
        <b>{size(track.columns.nbytes[row])}</b>{" "}
        {joined([track.shapeOf(row), `lives ${lifetimeText(track, row)}`])}
      </p>
      <p>{what({ ...site, step: null, operator, module: owner.module })}</p>
      <p>{bufferText(site)}</p>
      <p class="code">{track.sourceOf(site)}</p>
    </div>
  );
}
