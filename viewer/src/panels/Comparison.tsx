/** Two runs, or two devices, side by side and to one scale. */

import { useState } from "preact/hooks";
import { OptionsBar, topBytesOf, useOptions } from "../chart/options";
import type { Device } from "../data/device";
import type { Selection } from "../data/track";
import type { Longer } from "../data/types";
import { joined, share, size } from "../format";
import { Inspector } from "../moment/Inspector";
import { Alarms, PeakLine, Remedies } from "./Answer";
import { Changes, LivingLonger } from "./Changes";
import { Extras, Notes } from "./Extras";
import { useSelection } from "./RunView";
import { HINT, Timeline, Unpacking } from "./Timeline";

const CHART_HEIGHT = 230;

/** Devices of one run are in no order of time. */
const rolesOf = ([first, second]: Device[]) =>
  first.run === second.run ? ["Left", "Right"] : ["Before", "After"];

function headline([before, after]: Device[]): string {
  const [old, now] = [before.summary.peak_bytes, after.summary.peak_bytes];
  if (before.run === after.run) {
    return `${size(old)} on ${before.name}, and ${size(now)} on ${after.name}`;
  }
  if (old === now) return `The peak stays at ${size(now)}`;
  return `The peak ${now < old ? "falls" : "rises"} from ${size(old)} to ${size(now)}`;
}

interface Props {
  devices: Device[];
  first: Device[];
  /** Of the first pair. */
  longer: Longer[];
}

export function Comparison({ devices, first, longer }: Props) {
  const [pair, setPair] = useState(first);
  const roles = rolesOf(pair);
  const [active, setActive] = useState(1);
  const [options, setOptions] = useOptions();
  const sides = [useSelection(pair[0]), useSelection(pair[1])];
  const tracks = sides.flatMap(({ track }) => (track ? [track] : []));
  const [old, now] = pair.map((it) => it.summary.peak_bytes);
  const { track: inspected, ...inspecting } = sides[active];

  const halves = sides.map(({ track, selection, onSelect: select }, at) => {
    const device = pair[at];
    const onSelect = (it: Selection) => {
      setActive(at);
      select(it);
    };
    const showFailure = (it: number) => track && onSelect({ moment: track.columns.failure[it] });
    const onChoose = (it: Device) => setPair(pair.with(at, it));
    return (
      <section key={at} class="side" aria-label={roles[at]} aria-current={at === active}>
        <div>
          <Picker label={roles[at]} devices={devices} chosen={device} onChoose={onChoose} />
          <PeakLine device={device} />
          <Alarms device={device} onShow={showFailure} />
        </div>
        {track ? (
          <Timeline
            {...{ track, options, selection, onSelect }}
            topBytes={topBytesOf(pair, options)}
            height={CHART_HEIGHT}
            hasKeys={at === active}
          />
        ) : (
          <Unpacking />
        )}
        <div>
          <Remedies device={device} most={2} />
          <Notes run={device.run} />
        </div>
      </section>
    );
  });

  return (
    <>
      <div class="toolbar lead">
        <h2 class="headline">
          {headline(pair)}{" "}
          {old !== now && old > 0 && (
            <small>
              {now < old ? "−" : "+"}
              {share(Math.abs(now - old), old)}
            </small>
          )}
        </h2>
        <OptionsBar tracks={tracks} options={options} onChange={setOptions} />
      </div>
      <div class="sides">{halves}</div>
      <p class="hint">{HINT}</p>
      <Changes pair={pair} roles={roles} />
      {pair.every((it, at) => it === first[at]) && <LivingLonger rows={longer} />}
      {inspected && (
        <Inspector key={pair[active].id} track={inspected} label={roles[active]} {...inspecting} />
      )}
      {pair.map((device, at) => (
        <Extras key={at} device={device} label={roles[at]} />
      ))}
    </>
  );
}

interface PickerProps {
  label: string;
  devices: Device[];
  chosen: Device;
  onChoose: (device: Device) => void;
}

function Picker({ label, devices, chosen, onChoose }: PickerProps) {
  const nameOf = ({ run, name }: Device) => joined([run.name, run.devices.length > 1 && name]);
  return (
    <label class="picker">
      {label}
      <select
        value={chosen.id}
        onChange={(event) => onChoose(devices[event.currentTarget.selectedIndex])}
      >
        {devices.map((it) => (
          <option key={it.id} value={it.id}>
            {nameOf(it)}
          </option>
        ))}
      </select>
    </label>
  );
}
