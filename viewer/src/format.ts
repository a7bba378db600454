import type { Phase, Place } from "./data/types";

const UNITS = ["B", "KiB", "MiB", "GiB", "TiB"];
const DECIMALS = [0, 1, 1, 2, 2];

export const PHASES: Record<Phase, string> = {
  forward: "forward pass",
  backward: "backward pass",
  optimizer: "optimizer",
};

export function byteUnit(bytes: number): { bytes: number; name: string; decimals: number } {
  let power = 0;
  while (Math.abs(bytes) >= 1024 ** (power + 1) && power < UNITS.length - 1) power++;
  return { bytes: 1024 ** power, name: UNITS[power], decimals: DECIMALS[power] };
}

/** Digit for digit as the terminal has it, where a tie goes to the even digit. */
export function size(bytes: number): string {
  const unit = byteUnit(bytes);
  const scale = 10 ** unit.decimals;
  const scaled = (Math.abs(bytes) / unit.bytes) * scale;
  const rounded = scaled % 1 === 0.5 ? 2 * Math.round(scaled / 2) : Math.round(scaled);
  return `${bytes < 0 ? "−" : ""}${(rounded / scale).toFixed(unit.decimals)} ${unit.name}`;
}

export const change = (bytes: number) => (bytes > 0 ? "+" : "") + size(bytes);
export const count = new Intl.NumberFormat("en-US").format;
export const plural = (amount: number, noun: string) =>
  `${count(amount)} ${noun}${amount === 1 ? "" : "s"}`;
export const overhead = (ratio: number) => `+${(100 * ratio).toFixed(1)}%`;
export const percent = (ratio: number) => `${100 * ratio}%`;
export const spaced = (key: string) => key.replaceAll("_", " ");
export const fileName = (path: string) => path.slice(path.search(/[^/\\]*$/));
export const joined = (parts: unknown[], glue = " · ") => parts.filter(Boolean).join(glue);

export function share(part: number, whole: number): string {
  const rounded = Math.round((100 * part) / (whole || 1));
  return rounded === 0 && part > 0 ? "<1%" : `${rounded}%`;
}

export function duration(microseconds: number): string {
  if (microseconds < 1e3) return `${microseconds} µs`;
  if (microseconds < 1e6) return `${(microseconds / 1e3).toFixed(1)} ms`;
  return `${(microseconds / 1e6).toFixed(2)} s`;
}

export const when = (place: Place) =>
  joined([place.step && `step ${place.step}`, place.phase && PHASES[place.phase]], ", ");

export const what = ({ operator, module, where }: Place) =>
  joined([operator, module && `in ${module}`, where && `at ${where}`], " ");
