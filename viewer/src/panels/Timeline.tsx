import type { ComponentProps } from "preact";
import { Chart } from "../chart/Chart";

export const HINT = "Click a moment. Drag to pan. Pinch, or Ctrl and scroll, to zoom.";

export const Unpacking = () => <p class="unpacking faint">Unpacking the allocations…</p>;

/** The chart, or the reason why there is none. */
export function Timeline(props: ComponentProps<typeof Chart>) {
  if (props.track.device.summary.has_history) return <Chart {...props} />;
  return (
    <p class="notice plain">
      <b>This file has no history.</b> It shows one moment, and the real peak may have been higher.
      For a timeline, record with <code>memfit run</code>, or call{" "}
      <code>torch.cuda.memory._record_memory_history()</code> before the step.
    </p>
  );
}
