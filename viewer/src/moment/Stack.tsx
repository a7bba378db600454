import { useState } from "preact/hooks";
import type { Track } from "../data/track";
import { fileName, joined, PHASES, plural } from "../format";
import { bufferText } from "./fields";

/** Where one allocation was made, from the outermost call. */
export function Stack({ track, row }: { track: Track; row: number }) {
  const [showsAll, setShowsAll] = useState(false);
  const { site } = track.originOf(row);
  const all = track.stackOf(site);
  const frames = all.filter((frame) => showsAll || !frame.is_plumbing);
  return (
    <div class="stack">
      <p>{joined([site.phase && `In the ${PHASES[site.phase]}`, site.node, bufferText(site)])}</p>
      <ol>
        {frames.map(({ file, line, function: name, source, is_plumbing }, at) => (
          <li key={at} class={is_plumbing ? "faint" : ""}>
            <span title={file}>{joined([fileName(file), line], ":")}</span>
            <span>{name}</span>
            <b>{source}</b>
          </li>
        ))}
      </ol>
      {!all.length && <p class="faint">The file has no stack for this allocation.</p>}
      {frames.length < all.length && (
        <button type="button" class="link" onClick={() => setShowsAll(true)}>
          Show {plural(all.length - frames.length, "frame")} of PyTorch and Python
        </button>
      )}
    </div>
  );
}
