// Keeps what the page knows of the server up to date. See live.py for the other end.

import { get } from "./api.js";

export const PLOT_SECONDS = 300;
const SAMPLE_SECONDS = 1;
const INCIDENTS_KEPT = 200;
const POLL_MS = 1000;
const MOST_POLLS_A_SECOND = 8;
const RETRY_MS = 2000;

export const server = {
  link: "connecting", // then "live", "lost" or "needs key"
  problem: "", // why it is lost, if there is more to say than that no answer came
  heardAt: 0, // by the browser's clock, in milliseconds
  time: 0, // by the server's clock at that moment, in seconds
  status: null, // the last one known, also while the link is lost
  supervisorIsSilent: false,
  incidents: [], // oldest first, with those of earlier runs
  incidentCount: 0, // of this run
  samples: [],
  access: { key: null, admin: false, reason: "" },
  names: [], // the entries of /v1/models
};

let cursor = "";
let knownSetup = "";

/** Polls until the server asks for a key. Asking again without one would only fill its log. */
export async function watch(onChange) {
  let starts = []; // of the latest polls
  for (;;) {
    await whileHidden();
    const began = performance.now();
    starts = [...starts, began].slice(-MOST_POLLS_A_SECOND);
    const pause = await poll();
    onChange();
    if (server.link === "needs key") return;
    // Behind a load balancer, each answer may come from another server, and so at once.
    const earliest = starts.length === MOST_POLLS_A_SECOND ? starts[0] + 1000 : 0;
    await sleep(Math.max(earliest, began + pause) - performance.now());
  }
}

export function incidentKey(incident) {
  return JSON.stringify(["time", "process", "pid", "summary", "action"].map((field) => incident[field]));
}

export function incidentsOfThisRun() {
  return server.incidentCount ? server.incidents.slice(-server.incidentCount) : [];
}

/** Returns the least time from the start of this poll to that of the next. */
async function poll() {
  try {
    const isFresh = !cursor;
    const live = await get(`status/live?cursor=${encodeURIComponent(cursor)}`);
    // A launcher that has failed is about to exit, and its cause must not be lost with a request that comes too late.
    if (live.status.state !== "failed" || isFresh) await refreshTheRest(live.status, isFresh);
    accept(live, isFresh);
    return ["draining", "failed"].includes(live.status.state) ? POLL_MS : 0; // otherwise the server does the waiting
  } catch (error) {
    cursor = ""; // whatever answers next may be another run
    server.link = error.status === 401 ? "needs key" : "lost";
    server.problem = error.status === 0 ? "" : error.message;
    return RETRY_MS;
  }
}

async function refreshTheRest(status, isFresh) {
  const setup = JSON.stringify([status.generation, status.models.map((model) => [model.name, model.task])]);
  if (!isFresh && setup === knownSetup) return;
  const [access, names, history] = await Promise.allSettled([
    get("access"),
    get("v1/models"), // refused until a checkpoint has been read
    isFresh ? get(`incidents?limit=${INCIDENTS_KEPT}`) : server.incidents,
  ]);
  knownSetup = access.value ? setup : "";
  server.access = access.value ?? { ...server.access, admin: false, reason: access.reason.message };
  server.names = names.value?.data ?? [];
  server.incidents = history.value ?? server.incidents;
}

function accept(live, isFresh) {
  cursor = live.cursor;
  const incidents = [...server.incidents, ...live.status.incidents];
  const distinct = new Map(incidents.map((incident) => [incidentKey(incident), incident]));
  const samples = live.samples.map(({ age, loads }) => ({ time: live.time - age, loads }));
  // A fresh answer repeats all that its router has, and what an earlier router sent is kept.
  const repeatedFrom = isFresh && samples.length ? samples[0].time - SAMPLE_SECONDS / 2 : Infinity;
  const earlierSamples = server.samples.filter((sample) => sample.time < repeatedFrom);
  Object.assign(server, {
    link: "live",
    heardAt: Date.now(),
    time: live.time,
    status: live.status,
    supervisorIsSilent: live.supervisor_is_silent,
    incidents: [...distinct.values()].slice(-INCIDENTS_KEPT),
    incidentCount: live.incident_count,
    samples: [...earlierSamples, ...samples].filter((sample) => sample.time > live.time - PLOT_SECONDS),
  });
}

async function whileHidden() {
  while (document.hidden) {
    cursor = ""; // the server may restart meanwhile
    await new Promise((resolve) => document.addEventListener("visibilitychange", resolve, { once: true }));
  }
}

/** A timer of no length would still leave a gap, in which the launcher could fail unseen. */
async function sleep(milliseconds) {
  if (milliseconds > 0) await new Promise((resolve) => setTimeout(resolve, milliseconds));
}
