import { useMemo, useState } from "preact/hooks";
import { OptionsBar, topBytesOf, useOptions } from "../chart/options";
import type { Device } from "../data/device";
import type { Selection, Track } from "../data/track";
import type { Run } from "../data/types";
import { duration, joined, plural } from "../format";
import { useTrack } from "../hooks";
import { Inspector } from "../moment/Inspector";
import { Alarms, Peak, Remedies } from "./Answer";
import { Devices } from "./Devices";
import { Extras, Notes } from "./Extras";
import { HINT, Timeline, Unpacking } from "./Timeline";

const CHART_HEIGHT = 270;
const SOURCES = {
  memfit: "Recording",
  snapshot: "CUDA snapshot",
  trace: "Profiler trace",
  timeline: "Profiler timeline",
};

export const factsOf = ({ summary }: Run) =>
  joined([
    SOURCES[summary.source],
    summary.steps && plural(summary.steps, "step"),
    summary.seconds && duration(Math.round(summary.seconds * 1e6)),
    summary.rank !== null && `rank ${summary.rank}`,
    summary.torch_version && `torch ${summary.torch_version}`,
    summary.ended_by && `ended by ${summary.ended_by}`,
    !summary.command?.includes("ipykernel_launcher") && summary.command,
  ]);

/** A device's track once it is unpacked, and what is chosen in it. */
export function useSelection(device: Device) {
  const track = useTrack(device);
  const [chosen, setChosen] = useState<{ track?: Track; selection: Selection }>();
  const isCurrent = chosen && chosen.track === track;
  const opening = useMemo(() => ({ moment: track?.opening ?? 0 }), [track]);
  const onSelect = (selection: Selection) => setChosen({ track, selection });
  return { track, selection: isCurrent ? chosen.selection : opening, onSelect };
}

export function RunView({ run, devices }: { run: Run; devices: Device[] }) {
  const [device, setDevice] = useState<Device | undefined>(devices[run.foremost ?? 0]);
  if (!device) {
    return (
      <section>
        <h2>This recording is empty</h2>
        <p>No tensor was alive or allocated. Record a program that makes tensors.</p>
        <Notes run={run} />
      </section>
    );
  }
  return (
    <>
      {devices.length > 1 && <Devices devices={devices} chosen={device} onChoose={setDevice} />}
      <DeviceView device={device} />
    </>
  );
}

function DeviceView({ device }: { device: Device }) {
  const [options, setOptions] = useOptions();
  const { track, selection, onSelect } = useSelection(device);
  const showFailure = (at: number) => track && onSelect({ moment: track.columns.failure[at] });
  return (
    <>
      <Alarms device={device} onShow={showFailure} />
      <div class="halves">
        <div>
          <Peak device={device} />
          <Notes run={device.run} />
        </div>
        <Remedies device={device} />
      </div>
      {!track && <Unpacking />}
      {track && (
        <section class="timeline" aria-label="Timeline">
          {device.summary.has_history && (
            <div class="toolbar">
              <OptionsBar tracks={[track]} options={options} onChange={setOptions} />
              <span class="hint">{HINT}</span>
            </div>
          )}
          <Timeline
            {...{ track, options, selection, onSelect }}
            topBytes={topBytesOf([device], options)}
            height={CHART_HEIGHT}
            hasKeys
          />
        </section>
      )}
      {track && <Inspector key={device.id} {...{ track, selection, onSelect }} />}
      <Extras device={device} />
    </>
  );
}
