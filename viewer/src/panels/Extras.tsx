/** What only some files have: plans, compiled graphs, and notes. */

import type { Device } from "../data/device";
import type { Graph, Plan, Run } from "../data/types";
import { fileName, joined, overhead, size } from "../format";
import { type Field, Table } from "../Table";
import { Folded, Sentences } from "../widgets";
import { Frontier } from "./Frontier";

const operatorsOf = ([, runs]: Plan["recomputed"][number]) =>
  Object.entries(runs)
    .sort((a, b) => b[1] - a[1])
    .map(([name, times]) => `${times} ${name}`)
    .join(", ");

const RECOMPUTED: Field<Plan["recomputed"][number]>[] = [
  { title: "Time", kind: "number", value: (it) => it[2], cell: (it) => overhead(it[2]) },
  { title: "Recomputed in", kind: "code", value: (it) => it[0] },
  { title: "Extra runs", kind: "code", value: operatorsOf },
];

const GRAPHS_SHOWN = 8;

/** "forward at /a/b/model.py:7" without its folders. */
const shortened = (where: string) => where.replace(/(?<= at ).*/, fileName);

const GraphItem = ({ graph: { name, where, wrappers, aliasing } }: { graph: Graph }) => (
  <li>
    <h3 title={where ?? undefined}>{joined([name, where && shortened(where)])}</h3>
    <Sentences texts={aliasing.length ? aliasing : ["No aliasing or mutation was recorded."]} />
    {wrappers.length > 0 && (
      <details>
        <summary>Generated code</summary>
        {wrappers.map((path) => (
          <p key={path} class="code">
            {path}
          </p>
        ))}
      </details>
    )}
  </li>
);

function PlanPanel({ plan, graphs, label }: { plan: Plan; graphs: Graph[]; label?: string }) {
  const told = new Set(graphs.flatMap((graph) => graph.aliasing));
  const aliasing = plan.aliasing.filter((fact) => !told.has(fact));
  const floor = plan.frontier.at(-1);
  const facts = [
    `${size(plan.unfitted_bytes)} before, ${size(plan.peak_bytes)} after`,
    `${overhead(plan.overhead)} time, predicted`,
    `no plan can cost less than ${overhead(plan.least_overhead)}`,
    floor && `the floor is ${size(floor[0])} at ${overhead(floor[1])}`,
    `${plan.backend} backend`,
  ];
  return (
    <section class="plan" aria-label="Plan">
      <h2>
        {label ? `${label}: plan` : "Plan"} for {plan.model} within {size(plan.budget_bytes)}
      </h2>
      <p class="faint">{joined(facts)}</p>
      <div class="halves">
        <Frontier plan={plan} />
        {plan.recomputed.length ? (
          <Table label="Recomputed" fields={RECOMPUTED} rows={plan.recomputed} pageRows={8} />
        ) : (
          <p>Nothing is recomputed.</p>
        )}
      </div>
      {aliasing.length > 0 && <h3>Aliasing and mutation</h3>}
      <Sentences texts={aliasing} />
      <Sentences texts={plan.notes.map((note) => `Note: ${note}.`)} />
    </section>
  );
}

export function Extras({ device, label }: { device: Device; label?: string }) {
  return (
    <>
      {device.plans.map((plan) => (
        <PlanPanel key={plan.model} plan={plan} graphs={device.graphs} label={label} />
      ))}
      {device.graphs.length > 0 && (
        <section class="graphs">
          <h2>
            {label ? `${label}: compiled graphs` : "Compiled graphs"}, and what they alias or mutate
          </h2>
          <Folded
            most={GRAPHS_SHOWN}
            items={device.graphs.map((it) => <GraphItem key={it.name} graph={it} />)}
          />
        </section>
      )}
    </>
  );
}

export const Notes = ({ run }: { run: Run }) => (
  <div class="notes faint">
    <Sentences texts={run.summary.notes.map((note) => `Note: ${note}.`)} />
  </div>
);
