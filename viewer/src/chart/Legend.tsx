import type { Track } from "../data/track";
import { Clipped, Size, Swatch } from "../widgets";
import type { Stacking } from "./stacking";

interface Props {
  track: Track;
  stacking: Stacking;
  moment: number;
  /** The band that is drawn alone. */
  alone?: number;
  onPick: (band: number) => void;
}

export function momentName(track: Track, moment: number): string {
  if (track.columns.failure.includes(moment)) return "at the failure";
  return moment === track.peak ? "at the peak" : "at the cursor";
}

/** In the order of the chart, with the bytes at the chosen moment. */
export function Legend({ track, stacking, moment, alone, onPick }: Props) {
  const bytes = stacking.bytesAt(moment);
  const reservedBytes = track.reservedBytes(moment);
  const bands = stacking.bands.map(({ name, colour }, band) => (
    <li key={band}>
      <button
        type="button"
        class={bytes[band] && band === (alone ?? band) ? "" : "faint"}
        aria-pressed={band === alone}
        onClick={() => onPick(band)}
      >
        <Swatch colour={colour} />
        <Clipped text={name} />
        <Size bytes={bytes[band]} />
      </button>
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
