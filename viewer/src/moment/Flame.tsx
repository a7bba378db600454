import { greatest, max } from "d3-array";
import type { Category } from "../data/types";
import { percent, share, size } from "../format";
import { CategoryBar } from "../widgets";
import { type Box, boxesOf, LEAST_LABELLED_WIDTH, type Node } from "./tree";

const ROW_PIXELS = 25;

interface Props {
  /** From the root to the node that fills the width. */
  trail: Node[];
  categories: Category[];
  onFocus: (node: Node) => void;
}

export function Flame({ trail, categories, onFocus }: Props) {
  const boxes = boxesOf(trail);
  const rows = 1 + (max(boxes, (box) => box.depth) ?? 0);
  return (
    <div class="flame">
      <fieldset aria-label="Flame graph" style={{ height: `${rows * ROW_PIXELS}px` }}>
        {boxes.map((box, at) => (
          <FlameBox key={at} box={box} trail={trail} categories={categories} onFocus={onFocus} />
        ))}
      </fieldset>
    </div>
  );
}

function FlameBox({ box, trail, categories, onFocus }: Props & { box: Box }) {
  const { node, depth, left, width } = box;
  const bytes: Record<string, number> = {};
  for (const { category, bytes: own } of node.parts) {
    bytes[category.key] = (bytes[category.key] ?? 0) + own;
  }
  const isLabelled = width >= LEAST_LABELLED_WIDTH;
  return (
    <button
      type="button"
      class={depth < trail.length - 1 ? "above" : ""}
      tabIndex={isLabelled ? 0 : -1}
      title={`${node.detail}\n${size(node.bytes)}, ${share(node.bytes, trail[0].bytes)}`}
      style={{
        top: `${depth * ROW_PIXELS}px`,
        left: percent(left),
        width: percent(width),
        "--tint": greatest(categories, ({ key }) => bytes[key] ?? 0)?.colour,
      }}
      onClick={() => onFocus(node)}
    >
      {isLabelled && (
        <span class="label">
          {node.label} <span class="faint">{size(node.bytes)}</span>
        </span>
      )}
      {isLabelled && <CategoryBar categories={categories} bytes={bytes} />}
    </button>
  );
}
