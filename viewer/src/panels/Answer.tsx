/** What the page opens on: failures and leaks, the peak and its parts, and what would help. */

import { type Device, fatalFailure } from "../data/device";
import type { Failure } from "../data/types";
import { joined, plural, share, size, what, when } from "../format";
import { CategoryBar, CategoryName, Folded, Size } from "../widgets";

const CAUSES = {
  full: "The device is full",
  fragmented: "The memory is fragmented",
  capped: "The process is capped by a memory fraction",
};
const LEAKS_SHOWN = 3;
const PINS_SHOWN = 2;

interface AlarmsProps {
  device: Device;
  /** Takes the number of a failure. */
  onShow: (failure: number) => void;
}

export function Alarms({ device, onShow }: AlarmsProps) {
  const { ooms, leaks } = device.summary;
  const fatal = fatalFailure(device);
  const caught = ooms.length - (fatal ? 1 : 0);
  const show = (number: number) => (
    <button type="button" class="link" onClick={() => onShow(number)}>
      Show that moment
    </button>
  );
  return (
    <>
      {fatal && (
        <div class="notice fatal" role="alert">
          <b>{joined(["Out of memory", when(fatal)], ": ")}.</b> {requestText(fatal)}{" "}
          {causeText(fatal)} {show(ooms.length - 1)}
        </div>
      )}
      {caught > 0 && (
        <div class="notice" role="alert">
          <b>Ran out {plural(caught, "time")}, and went on.</b> {caught > 1 && "The first: "}
          {requestText(ooms[0])} {show(0)}
        </div>
      )}
      {leaks.length > 0 && (
        <div class="notice" role="alert">
          <Folded
            most={LEAKS_SHOWN}
            items={leaks.map(({ advice }) => (
              <li key={advice}>
                <b>Leak.</b> {advice}
              </li>
            ))}
          />
        </div>
      )}
    </>
  );
}

function requestText(failure: Failure): string {
  const place = (failure.operator ? "for " : "") + what(failure);
  const request = joined([`Asked for ${size(failure.requested_bytes)}`, place], " ");
  return `${request}, with ${size(failure.live_bytes)} in use.`;
}

function causeText(failure: Failure): string {
  const { cause, cached_bytes, reserved_bytes, largest_free_bytes, free_bytes, pins } = failure;
  if (!cause || !reserved_bytes || cached_bytes === null) return "";
  const facts = [
    `${size(cached_bytes)} of the ${size(reserved_bytes)} reserved was free`,
    largest_free_bytes !== null && `at most ${size(largest_free_bytes)} in one block`,
    free_bytes !== null && `and ${size(free_bytes)} more on the device`,
  ];
  const pinners = (cause === "fragmented" ? (pins ?? []) : [])
    .slice(0, PINS_SHOWN)
    .map((it) => joined([size(it.bytes), it.where ?? it.module], " from "));
  const pinned = ` ${size(failure.pinned_bytes ?? 0)} is pinned by ${pinners.join(" and ")}.`;
  return `${CAUSES[cause]}: ${joined(facts, ", ")}.${pinners.length ? pinned : ""}`;
}

export function PeakLine({ device: { name, summary } }: { device: Device }) {
  const facts = [
    summary.relative_to_start && "above the start",
    summary.capacity_bytes && `of ${size(summary.capacity_bytes)}`,
    `on ${name}`,
    summary.peak_reserved_bytes && `(${size(summary.peak_reserved_bytes)} reserved)`,
  ];
  return (
    <h2 class="peak-line">
      {summary.has_history ? "Peak " : "In use: "}
      <Size bytes={summary.peak_bytes} /> <small>{joined(facts, " ")}</small>
    </h2>
  );
}

export function Peak({ device }: { device: Device }) {
  const { at_peak, peak_bytes, peak_place } = device.summary;
  const present = device.categories.filter(({ key }) => at_peak[key]);
  return (
    <section class="peak" aria-label="Peak">
      <PeakLine device={device} />
      <p class="faint">{joined([when(peak_place), what(peak_place)])}</p>
      <CategoryBar categories={device.categories} bytes={at_peak} />
      <ul class="parts">
        {present
          .sort((a, b) => at_peak[b.key] - at_peak[a.key])
          .map((category) => (
            <li key={category.key}>
              <CategoryName category={category} />
              <Size bytes={at_peak[category.key]} />
              <span class="share">{share(at_peak[category.key], peak_bytes)}</span>
            </li>
          ))}
      </ul>
    </section>
  );
}

export function Remedies({ device, most = 4 }: { device: Device; most?: number }) {
  const fatal = fatalFailure(device);
  const remedies = fatal?.remedies ?? device.summary.remedies;
  const items = remedies.map(({ advice, frees_bytes }) => (
    <li key={advice}>
      <Size bytes={frees_bytes} />
      <span>{advice}</span>
    </li>
  ));
  const title = fatal ? "What would make room" : "What would lower the peak";
  return (
    <section class="remedies" aria-label="Remedies">
      <h3>{title}, by up to</h3>
      <Folded items={items} most={most} />
      {!remedies.length && <p class="faint">The file shows nothing that would free much.</p>}
    </section>
  );
}
