import { useMemo, useState } from "preact/hooks";
import type { Device } from "../data/device";
import type { Category, Grouping, Longer } from "../data/types";
import { change, percent, share } from "../format";
import { type Field, Table } from "../Table";
import { CategoryName, Choice, Size } from "../widgets";

interface Change {
  name: string | null;
  before: number;
  after: number;
}

const GROUPINGS: Grouping[] = ["category", "module", "line"];
const growth = ({ before, after }: Change) => after - before;

/** From the largest change. */
function changesOf([before, after]: Device[], grouping: Grouping): Change[] {
  const [old, now] = [before, after].map((device) => new Map(device.peak_by[grouping]));
  return [...new Set([...old.keys(), ...now.keys()])]
    .map((name) => ({ name, before: old.get(name) ?? 0, after: now.get(name) ?? 0 }))
    .filter(growth)
    .sort((a, b) => Math.abs(growth(b)) - Math.abs(growth(a)));
}

function fieldsOf(categories: Category[], roles: string[], mostBytes: number): Field<Change>[] {
  const named = ({ name }: Change) => {
    const category = categories.find((it) => it.key === name);
    return category ? <CategoryName category={category} /> : <code>{name ?? "(not known)"}</code>;
  };
  const side = (title: string, key: "before" | "after"): Field<Change> => ({
    title,
    kind: "number",
    value: (it) => it[key],
    cell: (it) => <Size bytes={it[key]} />,
  });
  const bar = (it: Change) => (
    <span class={growth(it) > 0 ? "swing up" : "swing down"}>
      <span style={{ width: percent(Math.abs(growth(it)) / (2 * mostBytes)) }} />
    </span>
  );
  return [
    { title: "Name", value: (it) => it.name ?? "", cell: named },
    side(roles[0], "before"),
    side(roles[1], "after"),
    {
      title: "Change",
      kind: "number",
      value: growth,
      cell: (it) => <data value={growth(it)}>{change(growth(it))}</data>,
    },
    { title: "Fall or rise", kind: "wide", value: growth, cell: bar },
  ];
}

/** What `memfit diff` says of two peaks. */
export function Changes({ pair, roles }: { pair: Device[]; roles: string[] }) {
  const [grouping, setGrouping] = useState<Grouping>("category");
  const known = GROUPINGS.filter((it) =>
    pair.some((own) => own.peak_by[it].some(([name]) => name)),
  );
  const rows = useMemo(() => changesOf(pair, grouping), [pair, grouping]);
  const fields = useMemo(() => {
    const mostBytes = rows.length ? Math.abs(growth(rows[0])) : 0;
    return fieldsOf(grouping === "category" ? pair[0].categories : [], roles, mostBytes || 1);
  }, [pair, roles, rows, grouping]);
  return (
    <section class="changes">
      <div class="toolbar">
        <h2>What changed at the peak</h2>
        <Choice label="By" options={known} value={grouping} onChange={setGrouping} />
      </div>
      <Table label="Changes" fields={fields} rows={rows} pageRows={10} />
    </section>
  );
}

const lifeField = (title: string, value: (it: Longer) => number): Field<Longer> => ({
  title,
  kind: "number",
  value,
  cell: (it) => (value(it) ? `${share(value(it), 1)} of a step` : "not made"),
});

const LONGER: Field<Longer>[] = [
  {
    title: "Size",
    kind: "number",
    value: (it) => it.bytes,
    cell: (it) => <Size bytes={it.bytes} />,
  },
  { title: "Count", kind: "number", value: (it) => it.tensors },
  { title: "Shape", kind: "code", value: (it) => it.shape },
  lifeField("Before", (it) => it.before_share),
  lifeField("After", (it) => it.after_share),
  { title: "Module", kind: "name", value: (it) => it.module },
  { title: "Operator", kind: "name", value: (it) => it.operator },
  { title: "Line", kind: "code", value: (it) => it.where },
  {
    title: "Until",
    kind: "wide",
    value: (it) => it.after_until,
    cell: (it) => (
      <span class="line" title={it.after_until}>
        {it.after_until}
      </span>
    ),
  },
];

export const LivingLonger = ({ rows }: { rows: Longer[] }) =>
  rows.length > 0 && (
    <section class="changes">
      <h2>Tensors that live longer</h2>
      <Table label="Tensors that live longer" fields={LONGER} rows={rows} pageRows={5} />
    </section>
  );
