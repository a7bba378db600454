import { render } from "preact";
import { App, Damage } from "./App";
import type { Report } from "./data/types";
import { unpack } from "./data/unpack";

const root = document.getElementById("root") ?? document.body;

unpack<Report, never>("report").then(
  ({ tables }) => {
    // The frontier has no categories, and borrows their colours.
    for (const { key, colour } of tables.categories) root.style.setProperty(`--${key}`, colour);
    render(<App report={tables} />, root);
  },
  (error) => render(<Damage error={error} />, root),
);
