import type { Track } from "../data/track";
import { Clipped, Size, Swatch } from "../widgets";
import type { Stacking } from "./stacking";

interface Props {
  track: Track;
  stacking: Stacking;
  moment: number;
}

export function momentName(track: Track, moment: number): string {
  if (track.columns.failure.includes(moment)) return "at the failure";
  return moment === track.peak ? "at the peak" : "at the cursor";
}

/** In the order of the chart, with the bytes at the chosen moment. */
export function Legend({ track, stacking, moment }: Props) {
  const bytes = stacking.bytesAt(moment);
  const reservedBytes = track.reservedBytes(moment);
  const bands = stacking.bands.map(({ name, colour }, band) => (
    <li key={band} class={bytes[band] ? "" : "faint"}>
      <Swatch colour={colour} />
      <Clipped text={name} />
      <Size bytes={bytes[band]} />
    </li>
  ));
  return (
    <ul class="legend" aria-label="Legend">
      <li class="total">
        <Clipped text={momentName(track, moment)} />
        <Size bytes={track.liveBytes[moment]} />
      </li>
      {bands.reverse()}
      {reservedBytes !== null && (
        <li>
          <span class="swatch dotted" />
          <Clipped text="reserved" />
          <Size bytes={reservedBytes} />
        </li>
      )}
    </ul>
  );
}
