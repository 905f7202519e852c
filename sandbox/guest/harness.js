// Runs the cases in the JSON file given, each in the scope of a fresh copy of the task's code.
const fs = require("fs");
const path = require("path");
const vm = require("vm");
const { createRequire } = require("module");

const job = JSON.parse(fs.readFileSync(process.argv[2], "utf8"));
const key = process.env.REPAIRGYM_KEY;
delete process.env.REPAIRGYM_KEY;
const { writeSync } = fs;
const { stringify } = JSON;
const exit = process.reallyExit.bind(process);
const send = (report) => writeSync(3, `\n${key}${stringify(report)}\n`);

async function runCase(code, source) {
  // console.assert only prints. Its failure must count even if the candidate catches what we throw.
  let failure = null;
  const assert = (holds, ...details) => {
    if (!holds) throw (failure = new Error(["console.assert failed", ...details].join(" ")));
  };
  const [own, checking] = [{ ...console }, Object.freeze({ ...console, assert })];
  const body = `${job.prelude};${code}\n;return async (console) => {${job.setup}\n;{${source}\n}}`;
  const names = ["require", "module", "exports", "__filename", "__dirname"];
  const module = { exports: {} };
  const loader = createRequire(job.entry);
  for (const loaded of Object.keys(loader.cache)) delete loader.cache[loaded];
  globalThis.console = own;
  const load = vm.compileFunction(body, names, { filename: job.entry });
  await load(loader, module, module.exports, job.entry, path.dirname(job.entry))(checking);
  if (failure) throw failure;
}

async function main() {
  let code;
  try {
    code = fs.readFileSync(job.entry, "utf8").replace(/^#!.*/, "");
    new vm.Script(code, { filename: job.entry }); // Also refuses a top-level return, which would skip the case.
  } catch (error) {
    send({ build_error: String(error) });
    exit(1);
  }
  for (const [name, source] of job.cases) {
    send({ start: name });
    const began = process.hrtime.bigint();
    const report = await runCase(code, source).then(
      () => ({ status: "passed" }),
      (error) => ({ status: "failed", message: String(error).slice(0, 2000) }),
    );
    send({ test: name, seconds: Number(process.hrtime.bigint() - began) / 1e9, ...report });
  }
  exit(0);
}

main();
