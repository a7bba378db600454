const BLOCK = 64;

/** Bytes at each moment, which finds its highest in any range without reading all of it. */
export class Curve {
  /** The highest value of each block of moments. */
  private readonly crests: Float64Array;

  constructor(readonly values: Float64Array) {
    this.crests = new Float64Array(Math.floor(values.length / BLOCK)).map(
      (_, block) => values[highest(values, block * BLOCK, (block + 1) * BLOCK)],
    );
  }

  /** The first fullest moment from one up to another. */
  highestIn(start: number, stop: number): number {
    const { values } = this;
    const [first, last] = [Math.floor(start / BLOCK) + 1, Math.ceil(stop / BLOCK) - 1];
    if (first >= last) return highest(values, start, stop);
    const block = highest(this.crests, first, last);
    return [
      highest(values, start, first * BLOCK),
      highest(values, block * BLOCK, (block + 1) * BLOCK),
      highest(values, last * BLOCK, stop),
    ].reduce((best, it) => (values[it] > values[best] ? it : best));
  }
}

/** The index of the first highest value in a range that is not empty. */
export function highest(values: Float64Array, start: number, stop: number): number {
  let best = start;
  for (let at = start + 1, most = values[start]; at < stop; at++) {
    if (values[at] > most) {
      most = values[at];
      best = at;
    }
  }
  return best;
}
