/** Reads what memfit.report.page.packing writes. */

declare global {
  interface Uint8ArrayConstructor {
    /** Only newer browsers have it. */
    fromBase64?(text: string): Uint8Array<ArrayBuffer>;
  }
}

interface Layout {
  name: string;
  count: number;
  width: number;
  is_rising: boolean;
}

export async function unpack<T, C>(id: string): Promise<{ tables: T; columns: C }> {
  const text = document.getElementById(id)?.textContent;
  if (!text) throw new Error(`its part "${id}" is missing`);
  const stream = new Blob([bytesOf(text)]).stream().pipeThrough(new DecompressionStream("deflate"));
  const bytes = new Uint8Array(await new Response(stream).arrayBuffer());
  let offset = 4 + new DataView(bytes.buffer).getUint32(0, true);
  const header: { tables: T; layout: Layout[] } = JSON.parse(
    new TextDecoder().decode(bytes.subarray(4, offset)),
  );
  const columns: Record<string, Float64Array> = {};
  for (const layout of header.layout) {
    columns[layout.name] = columnOf(bytes.subarray(offset), layout);
    offset += layout.count * layout.width;
  }
  return { tables: header.tables, columns: columns as C };
}

function bytesOf(base64: string): Uint8Array<ArrayBuffer> {
  if (Uint8Array.fromBase64) return Uint8Array.fromBase64(base64);
  const text = atob(base64);
  const bytes = new Uint8Array(text.length);
  for (let at = 0; at < text.length; at++) bytes[at] = text.charCodeAt(at);
  return bytes;
}

function columnOf(planes: Uint8Array, { count, width, is_rising }: Layout): Float64Array {
  const values = new Float64Array(count);
  for (let plane = 0; plane < width; plane++) {
    const weight = 256 ** plane;
    const start = plane * count;
    for (let at = 0; at < count; at++) values[at] += planes[start + at] * weight;
  }
  if (is_rising) for (let at = 1; at < count; at++) values[at] += values[at - 1];
  return values;
}
