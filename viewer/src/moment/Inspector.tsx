/** What was alive at one moment. The search narrows the flame graph, and both narrow the table. */

import { useLayoutEffect, useMemo, useRef, useState } from "preact/hooks";
import { momentName } from "../chart/Legend";
import { bytesOf, countOf, type Owner, ownersOf, type Part, partsAt } from "../data/owners";
import type { Selection, Track } from "../data/track";
import { duration, joined, plural, size, spaced, what, when } from "../format";
import { useKeys } from "../hooks";
import { Table } from "../Table";
import { Choice, Size } from "../widgets";
import { Flame } from "./Flame";
import { allocationFields, ownerFields } from "./fields";
import { hasSegments, Segments } from "./Segments";
import { Stack } from "./Stack";
import { matching } from "./search";
import { follow, keysOf, type Nesting, treeOf } from "./tree";

interface Props {
  track: Track;
  selection: Selection;
  onSelect: (selection: Selection) => void;
  /** Which run it is, where there are two. */
  label?: string;
}

function nestingsOf({ tables }: Track): Nesting[] {
  const all: [Nesting, unknown][] = [
    ["module", tables.by_module.names.length],
    ["layer", tables.sites.some((site) => site.pattern !== site.module)],
    ["stack", true],
    ["full stack", tables.frames.some((frame) => frame.is_plumbing)],
  ];
  return all.filter(([, isKnown]) => isKnown).map(([nesting]) => nesting);
}

export function Inspector(props: Props) {
  const { track, selection } = props;
  const nestings = useMemo(() => nestingsOf(track), [track]);
  const [nesting, setNesting] = useState(nestings[0]);
  const [focus, setFocus] = useState<string[]>([]);
  const [query, setQuery] = useState("");
  const search = useRef<HTMLInputElement>(null);
  const alive = useMemo(() => partsAt(track, selection.moment), [track, selection.moment]);
  const tree = useMemo(
    () => treeOf(track, matching(track, alive, query), nesting),
    [track, alive, query, nesting],
  );
  const trail = follow(tree, focus);
  const { parts } = trail[trail.length - 1];
  const isNarrowed = query.trim() !== "" || trail.length > 1;
  const clear = () => {
    setQuery("");
    setFocus([]);
  };
  useKeys({ "/": () => search.current?.focus(), Escape: clear });

  return (
    <section class="inspector" aria-label="Alive at the chosen moment">
      <Heading {...props} alive={alive} />
      <div class="toolbar">
        <Choice label="Flame graph by" options={nestings} value={nesting} onChange={setNesting} />
        <input
          ref={search}
          type="search"
          aria-label="Search"
          placeholder="Search modules, lines, operators, shapes"
          value={query}
          onInput={(event) => setQuery(event.currentTarget.value)}
          onKeyDown={(event) => event.key === "Escape" && event.currentTarget.blur()}
        />
        {isNarrowed && (
          <button type="button" class="chip" onClick={clear}>
            Only {size(bytesOf(parts))} in {plural(countOf(parts), "allocation")} ×
          </button>
        )}
      </div>
      <Flame
        trail={trail}
        categories={track.device.categories}
        onFocus={(node) => setFocus(keysOf(node))}
      />
      <Lists {...props} parts={parts} />
    </section>
  );
}

function Heading({ track, selection: { moment }, label, alive }: Props & { alive: Part[] }) {
  const { has_history, allocations } = track.device.summary;
  const place = track.placeAt(moment);
  const facts = [
    allocations !== null && plural(countOf(alive), "allocation"),
    when(place),
    track.hasTimes && duration(track.columns.time_us[moment]),
    what(place),
  ];
  return (
    <header aria-live="polite">
      <h2>
        {label && `${label}: `}
        <Size bytes={track.liveBytes[moment]} /> alive {has_history && momentName(track, moment)}
      </h2>
      <p class="faint">{joined(facts)}</p>
    </header>
  );
}

type List = "owners" | "allocations" | "segments";

function Lists({ track, selection, onSelect, parts }: Props & { parts: Part[] }) {
  const { moment } = selection;
  const [list, setList] = useState<List>("owners");
  const [owner, setOwner] = useState<Owner>();
  const lists: List[] = ["owners"];
  if (track.device.summary.allocations !== null) lists.push("allocations");
  if (hasSegments(track)) lists.push("segments");
  useLayoutEffect(() => setOwner(undefined), [parts]);
  const show = (next: List, only?: Owner) => {
    setList(next);
    setOwner(only);
  };

  return (
    <>
      <div class="toolbar">
        <Choice label="List" options={lists} value={list} onChange={show} />
        {owner && (
          <button type="button" class="chip" onClick={() => setOwner(undefined)}>
            Only {joined([spaced(owner.category.key), owner.module, owner.site.where])} ×
          </button>
        )}
      </div>
      {list === "owners" && (
        <Owners
          track={track}
          parts={parts}
          liveBytes={track.liveBytes[moment]}
          onPick={lists.includes("allocations") ? (it) => show("allocations", it) : undefined}
        />
      )}
      {list === "allocations" && (
        <Allocations {...{ track, selection, onSelect }} parts={owner?.parts ?? parts} />
      )}
      {list === "segments" && <Segments track={track} moment={moment} />}
    </>
  );
}

interface OwnersProps {
  track: Track;
  parts: Part[];
  liveBytes: number;
  onPick?: (owner: Owner) => void;
}

function Owners({ track, parts, liveBytes, onPick }: OwnersProps) {
  const owners = useMemo(() => ownersOf(parts), [parts]);
  const fields = useMemo(() => ownerFields(track, liveBytes), [track, liveBytes]);
  return <Table label="Owners" fields={fields} rows={owners} sortedBy="Size" onPick={onPick} />;
}

function Allocations({ track, selection, onSelect, parts }: Props & { parts: Part[] }) {
  const rows = useMemo(() => parts.flatMap((part) => part.rows), [parts]);
  const fields = useMemo(() => allocationFields(track), [track]);
  return (
    <Table
      label="Allocations"
      fields={fields}
      rows={rows}
      sortedBy="Size"
      isPicked={(row) => row === selection.row}
      onPick={(row) => onSelect({ ...selection, row: row === selection.row ? undefined : row })}
      detail={(row) => <Stack track={track} row={row} />}
    />
  );
}
