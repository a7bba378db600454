import { least, ticks } from "d3-array";
import { useState } from "preact/hooks";
import { byteTicks } from "../chart/axis";
import type { Plan } from "../data/types";
import { overhead, size } from "../format";
import { useWidth } from "../hooks";

const [LEFT, TOP, BOTTOM, HEIGHT] = [56, 26, 226, 266];

/** Each peak that can be had, against the extra time that it costs. */
export function Frontier({ plan }: { plan: Plan }) {
  const [element, width] = useWidth<HTMLDivElement>();
  const [pointed, setPointed] = useState<[number, number]>();
  const chosen: [number, number] = [plan.peak_bytes, plan.overhead];
  const points = [...plan.frontier, chosen];
  const highest = Math.max(1, ...points.map(([bytes]) => bytes));
  const budget = Math.min(plan.budget_bytes, 1.5 * highest);
  const topBytes = 1.05 * Math.max(highest, budget);
  const topOverhead = 1.08 * Math.max(0.01, ...points.map(([, ratio]) => ratio));
  const right = Math.max(width - 24, LEFT + 1);
  const x = (bytes: number) => LEFT + ((right - LEFT) * bytes) / topBytes;
  const y = (ratio: number) => BOTTOM - ((BOTTOM - TOP) * ratio) / topOverhead;
  const stairs = plan.frontier.map(([bytes, ratio]) => `V${y(ratio)}H${x(bytes)}`).join("");
  const [shownBytes, shownRatio] = pointed ?? chosen;

  function point({ clientX }: PointerEvent) {
    const at = clientX - (element.current?.getBoundingClientRect().left ?? 0);
    setPointed(least(points, ([bytes]) => Math.abs(x(bytes) - at)));
  }

  return (
    <div
      ref={element}
      class="frontier"
      onPointerMove={point}
      onPointerLeave={() => setPointed(undefined)}
    >
      <svg role="img" aria-label="Frontier of peak against extra time" height={HEIGHT}>
        {ticks(0, 100 * topOverhead, 4).map((mark) => (
          <g key={mark} transform={`translate(0 ${y(mark / 100)})`}>
            <line class="grid" x1={LEFT} x2={right} />
            <text x={LEFT - 8} dy="0.32em" text-anchor="end">{`+${mark}%`}</text>
          </g>
        ))}
        {byteTicks(topBytes, (right - LEFT) / 110).map(([bytes, label]) => (
          <text key={bytes} x={x(bytes)} y={BOTTOM + 17} text-anchor="middle">
            {label}
          </text>
        ))}
        <text x={(LEFT + right) / 2} y={HEIGHT - 4} text-anchor="middle">
          peak of the step, against predicted extra time
        </text>
        <path class="stairs" d={`M${right},${y(plan.frontier[0]?.[1] ?? 0)}${stairs}`} />
        <g class="ceiling" transform={`translate(${x(budget)} 0)`}>
          <line y1={TOP} y2={BOTTOM} />
          <text class="alarm" y={TOP - 6} text-anchor={budget > topBytes / 2 ? "end" : "middle"}>
            budget {size(plan.budget_bytes)} {budget < plan.budget_bytes && "→"}
          </text>
        </g>
        <circle class="chosen" cx={x(chosen[0])} cy={y(chosen[1])} r={6} />
        <g class="readout" transform={`translate(${x(shownBytes)} ${y(shownRatio)})`}>
          <circle r={3} />
          <text x={10} y={-8} text-anchor={shownBytes > 0.7 * topBytes ? "end" : "start"}>
            {size(shownBytes)} at {overhead(shownRatio)}
          </text>
        </g>
      </svg>
    </div>
  );
}
