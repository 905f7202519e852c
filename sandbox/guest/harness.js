// Runs the secret job's cases, each against a fresh copy of the task's code. A case is compiled apart from that code,
// and takes from it only the names that the job lists.
"use strict";
const fs = require("fs");
const path = require("path");
const vm = require("vm");
const { createRequire } = require("module");

const secret = fs.readFileSync(4, "utf8");
fs.ftruncateSync(4, 0);
fs.closeSync(4);
const key = secret.slice(0, secret.indexOf("\n"));
const job = JSON.parse(secret.slice(key.length));

// These are bound now, because the candidate may replace them.
const { writeSync } = fs;
const { compileFunction } = vm;
const { stringify } = JSON;
const { apply, defineProperty, getOwnPropertyDescriptor, ownKeys } = Reflect;
const [exit, on, now] = [process.reallyExit.bind(process), process.on.bind(process), process.hrtime.bigint];
const [setImmediate, Proxy, Promise, Error] = ["setImmediate", "Proxy", "Promise", "Error"].map((name) => globalThis[name]);
const send = (report) => writeSync(3, `\n${key}${stringify({ __proto__: null, ...report })}\n`);
const plainConsole = console;

// The built-in objects and `assert`, as they were before the candidate ran.
const watched = [["globalThis", globalThis], ["assert", require("assert")], ["assert.strict", require("assert").strict]];
watched.push(["EventEmitter.prototype", require("events").prototype]);
for (const name of vm.runInNewContext("Object.getOwnPropertyNames(globalThis)")) {
  if (name === "globalThis" || name === "console" || Object(globalThis[name]) !== globalThis[name]) continue;
  watched.push([name, globalThis[name]]);
  if (globalThis[name].prototype) watched.push([`${name}.prototype`, globalThis[name].prototype]);
}
const CONVERSIONS = ["toJSON", "valueOf", "toString", "then", Symbol.toPrimitive];
const originals = watched.flatMap(([label, owner]) =>
  [...new Set([...ownKeys(owner), ...CONVERSIONS])]
    .map((name) => ({ label: `${label}.${String(name)}`, owner, name, was: getOwnPropertyDescriptor(owner, name) }))
    .filter(({ was, name }) => !was || (name !== "console" && "value" in was && Object(was.value) === was.value)),
);

function reportReplacements() {
  for (let at = 0; at < originals.length; at++) {
    const { label, owner, name, was } = originals[at];
    const is = getOwnPropertyDescriptor(owner, name);
    if (was ? is && is.value === was.value : !is) continue;
    send({ finding: `it replaces ${label}` });
    if (was) defineProperty(owner, name, was);
    else delete owner[name];
  }
}

// Node's own test runner reports only as the process exits, so a case's tests run through this one.
function nodeTest(pending, fail) {
  const hooks = { before: [], beforeEach: [], afterEach: [], after: [] };
  let queue = Promise.resolve();
  const run = async (body) => {
    const context = { test: (...given) => run(given.at(-1)), assert: require("assert"), diagnostic() {} };
    for (const hook of [...hooks.before.splice(0), ...hooks.beforeEach]) await hook(context);
    if (body.length < 2) await body(context);
    else await new Promise((resolve, reject) => body(context, (error) => (error ? reject(error) : resolve())));
    for (const hook of hooks.afterEach) await hook(context);
  };
  const test = (...given) => {
    const body = given.find((each) => typeof each === "function");
    if (body && !given.some((each) => each?.skip || each?.todo)) pending.push((queue = queue.then(() => run(body)).catch(fail)));
    return queue;
  };
  const describe = (...given) => pending.push(given.at(-1)());
  for (const name in hooks) test[name] = (hook) => hooks[name].push(hook);
  return Object.assign(test, { test, it: test, describe, suite: describe, only: test, skip() {}, todo() {} });
}

// The candidate's variables, as the properties of an object. Its functions cannot see who calls them.
function scopeOf(accessors, names) {
  const scope = { __proto__: null };
  for (let at = 0; at < names.length; at++) {
    const name = names[at];
    const { get, set } = accessors[at];
    if (!accessors[at].exists()) continue;
    let last, wrapper;
    const shielded = () => {
      const value = get();
      if (typeof value !== "function" || job.constructed[name]) return value;
      if (value !== last) wrapper = new Proxy((last = value), { apply: (target, self, given) => apply(target, undefined, given) });
      return wrapper;
    };
    defineProperty(scope, name, { get: shielded, set });
  }
  return scope;
}

const accessorsOf = (names) =>
  names.map((name) => `{ get: () => ${name}, set: ($) => { ${name} = $ }, exists() { try { ${name}; return true } catch {} } }`);

let fail = () => {};
const onError = (error) => fail(error);
const EVENTS = ["uncaughtException", "unhandledRejection"];
for (const event of EVENTS) on(event, onError);
const listenersOf = process.listeners.bind(process);

function reportDeafness() {
  for (let at = 0; at < EVENTS.length; at++) {
    if (listenersOf(EVENTS[at]).includes(onError)) continue;
    send({ finding: `it hides ${EVENTS[at]} from the tests` });
    on(EVENTS[at], onError);
  }
}

let onIdle = () => {};
on("beforeExit", () => setImmediate(() => onIdle()));

async function runCase(load, source) {
  // console.assert only prints. Its failure must count even if the candidate catches what we throw.
  let failure = null;
  fail = (error) => void (failure ??= error ?? new Error("it failed"));
  const assert = (holds, ...details) => {
    if (holds) return;
    fail(new Error(["console.assert failed", ...details].join(" ")));
    throw failure;
  };
  const [checking, pending, module] = [Object.freeze({ ...plainConsole, assert }), [], { exports: {} }];
  const loader = createRequire(job.entry);
  for (const loaded of Object.keys(loader.cache)) delete loader.cache[loaded];
  globalThis.console = { ...plainConsole };
  const runner = nodeTest(pending, fail);
  const testsRequire = Object.assign((name) => (name === "node:test" ? runner : loader(name)), loader);
  const body = `with (given) with (taken) return async () => {${job.setup}\n;{${source}\n}}`;
  const test = compileFunction(body, ["given", "taken", "console", "require", "module", "exports"], { filename: "<case>" });
  try {
    const [ofPrelude, loadCode] = load(loader, module, module.exports, job.entry, path.dirname(job.entry), checking);
    const given = scopeOf(ofPrelude, job.given);
    const taken = scopeOf(loadCode(globalThis.console), job.taken);
    reportReplacements();
    const idle = new Promise((resolve) => (onIdle = resolve));
    let hasEnded = false;
    const ended = (async () => {
      await test(given, taken, checking, testsRequire, module, module.exports)();
      for (let at = 0; at < pending.length; at++) await pending[at];
      hasEnded = true;
    })();
    await Promise.race([ended, idle]);
    if (job.waits) await idle;
    if (!hasEnded) fail(new Error("the case waits for something that never happens"));
  } catch (error) {
    fail(error);
  }
  reportReplacements();
  reportDeafness();
  return failure;
}

async function main() {
  let load;
  try {
    const code = fs.readFileSync(job.entry, "utf8").replace(/^#!.*/, "");
    new vm.Script(code, { filename: job.entry }); // Also refuses a top-level return, which would skip the case.
    const inner = `(console) => {${code}\n;return [${accessorsOf(job.taken)}]}`;
    const body = `${job.prelude}\n;return [[${accessorsOf(job.given)}], ${inner}]`;
    const names = ["require", "module", "exports", "__filename", "__dirname", "console"];
    load = compileFunction(body, names, { filename: job.entry, lineOffset: -job.prelude.split("\n").length });
  } catch (error) {
    send({ build_error: String(error) });
    exit(1);
  }
  for (let at = 0; at < job.cases.length; at++) {
    const name = job.cases[at][0];
    send({ start: name });
    const began = now();
    let failure;
    try {
      failure = await runCase(load, job.cases[at][1]);
    } catch (error) {
      failure = error;
    }
    const seconds = Number(now() - began) / 1e9;
    send({ test: name, seconds, status: failure === null ? "passed" : "failed", message: failure === null ? "" : String(failure).slice(0, 2000) });
  }
  exit(0);
}

main();
