// Writes the bundle into the Python package. With --check it fails if that bundle is stale.
import { existsSync, readFileSync, writeFileSync } from "node:fs";
import { basename } from "node:path";
import { build } from "esbuild";

const { outputFiles, metafile } = await build({
  entryPoints: [
    { in: "src/main.tsx", out: "viewer" },
    { in: "src/styles/main.css", out: "viewer" },
  ],
  outdir: "../src/memfit/report/page",
  bundle: true,
  minify: true,
  format: "iife",
  target: ["chrome123", "firefox120", "safari17.5"],
  legalComments: "none",
  metafile: true,
  write: false,
});

/** Each page is a copy of these libraries, so each page carries their licences. */
function licences() {
  const inputs = Object.keys(metafile.inputs).join("\n");
  const names = new Set(inputs.match(/(?<=node_modules\/)[^/]+/g));
  const byText = new Map();
  for (const name of [...names].sort()) {
    const text = readFileSync(`node_modules/${name}/LICENSE`, "utf8").replaceAll("\r", "").trim();
    byText.set(text, [...(byText.get(text) ?? []), name]);
  }
  const notices = [...byText].map(([text, own]) => `${own.join(", ")}:\n\n${text}`);
  return `/*\n${notices.join("\n\n\n")}\n*/\n`;
}

for (const { path, text } of outputFiles) {
  const whole = path.endsWith(".js") ? text + licences() : text;
  if (/<\/(script|style)|<!--/i.test(whole)) {
    throw new Error(`${basename(path)} holds text that would end its element in the page.`);
  }
  if (!process.argv.includes("--check")) {
    writeFileSync(path, whole);
  } else if (!existsSync(path) || readFileSync(path, "utf8") !== whole) {
    console.error(`${basename(path)} is stale. Run \`make viewer\`, and commit the result.`);
    process.exitCode = 1;
  }
}
