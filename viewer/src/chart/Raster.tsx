import { useLayoutEffect, useRef } from "preact/hooks";
import { type Picture, paint } from "./paint";

/** At most one column for each pixel of the screen, so that scaling drops none. */
export const columnsIn = (width: number) =>
  Math.max(Math.floor(width * Math.min(devicePixelRatio, 1)), 1);

interface Props {
  picture: Picture;
  height: number;
  markedRow?: number;
}

export function Raster({ picture, height, markedRow }: Props) {
  const canvas = useRef<HTMLCanvasElement>(null);
  const rows = Math.round(height * devicePixelRatio);
  useLayoutEffect(() => {
    if (canvas.current && rows) paint(canvas.current, picture, markedRow);
  }, [picture, rows, markedRow]);
  return <canvas ref={canvas} width={picture.sample.picks.length} height={rows} />;
}
