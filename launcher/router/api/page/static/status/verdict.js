// Decides what the top of the page says: is the server healthy, and if not, why, and what should be done?

import { count, sentence } from "../format.js";
import { incidentsOfThisRun } from "../monitor.js";

const SERVING = ["ready", "degraded"];
const TROUBLED = ["recovering", "failed"];
const OUT_OF_SERVICE = ["draining", "drained"];
const RELOADING = ["checking", "starting", "draining"];

/** Gives a `tone`, a `title`, a `summary` and `problems`, each with `why`, `advice` and perhaps an `incident`. */
export function verdictOf(server) {
  const { status } = server;
  if (status.state === "failed") return failed(status);
  if (server.link === "lost") return lost(status);
  if (server.supervisorIsSilent) return unsupervised(status);

  const problems = problemsOf(status);
  switch (status.state) {
    case "ready":
      return ready(status, problems);
    case "starting":
      return verdict(
        problems.length ? "warn" : "busy",
        "Starting",
        "Requests are taken once a replica is ready.",
        problems,
      );
    case "recovering":
      return verdict(
        "warn",
        "Recovering",
        "No replica serves now. Requests wait, and go on when one is back.",
        problems,
      );
    case "draining":
      return verdict("busy", "Stopping", "Running requests may finish, and then the server exits.");
    default:
      return degraded(status, problems);
  }
}

export function isReloading(status) {
  return RELOADING.includes(status.reload?.state);
}

function verdict(tone, title, summary, problems = []) {
  return { tone, title, summary, problems };
}

function ready(status, problems) {
  if (problems.length) return degraded(status, problems);
  if (isReloading(status))
    return verdict("busy", "Reloading", `${whatServes(status)} ${sentence(status.reload.detail)}`);
  return verdict("good", "Healthy", whatServes(status));
}

function degraded(status, problems) {
  if (problems.length && problems.every((problem) => problem.isPlanned)) {
    return verdict("idle", "In maintenance", whatServes(status), problems);
  }
  const explained = problems.length || !status.detail ? problems : [{ why: status.detail }];
  return verdict("warn", "Degraded", whatServes(status), explained);
}

function failed(status) {
  const incident = incidentsOfThisRun().findLast((each) => status.detail.includes(each.summary));
  const problem = incident ? problemFrom(incident) : { why: status.detail };
  problem.advice = `${problem.advice ?? ""} Once that is mended, start the server again.`.trim();
  return verdict("bad", "Failed", "The launcher has given up.", [problem]);
}

function lost(status) {
  if (status.state === "draining") return verdict("idle", "Stopped", "The server was asked to stop, and has gone.");
  const advice =
    "Check the network, and whether the launcher still runs. If it has exited, the last line of its log says why, " +
    "and `launcher incidents` shows what came before.";
  const lastKnown = problemsOf(status).map(({ why, incident }) => ({ why, incident, whyTitle: "Last known" }));
  return verdict("bad", "No connection", "What follows is how things stood when the server last answered.", [
    { advice },
    ...lastKnown,
  ]);
}

function unsupervised(status) {
  const why = `The launcher, pid ${status.launcher_pid}, has stopped running its loop.`;
  const advice = "If it was stopped by a signal or a debugger, let it continue. Otherwise restart the server.";
  return verdict("bad", "Unsupervised", "Nothing restarts a process that fails, and the states below are old.", [
    { why, advice },
  ]);
}

function whatServes({ models, replicas, workers }) {
  const unloaded = models.filter((model) => model.state === "unloaded");
  const loaded = models.filter((model) => model.state !== "unloaded");
  const running = workers.filter((worker) => !["unloaded", "exited"].includes(worker.state));
  const isAlone = loaded.length === 1 && SERVING.includes(loaded[0].state);
  const parts = [
    loaded.length > 0 && (isAlone ? loaded[0].name : howMany(loaded, "model")),
    running.some((worker) => worker.state === "ready") && howMany(running, "worker"),
  ];
  if (loaded.length && replicas.length) parts[0] += ` on ${howMany(replicas, "replica")}`;
  const served = parts.filter(Boolean).join(", and ");
  const waiting = unloaded.length > 0 && `${count(unloaded.length, "model")} will load on demand.`;
  return [served && `Serving ${served}.`, waiting].filter(Boolean).join(" ");
}

function howMany(units, noun) {
  const serving = units.filter((unit) => SERVING.includes(unit.state)).length;
  return serving === units.length ? count(serving, noun) : `${serving} of ${count(units.length, noun)}`;
}

function problemsOf(status) {
  const incidents = incidentsOfThisRun();
  const problems = [];
  const add = (isAbout, otherwise) => {
    const incident = incidents.findLast(isAbout);
    problems.push(incident ? problemFrom(incident) : otherwise);
  };

  const failedModels = status.models.filter((model) => model.state === "failed");
  for (const model of failedModels) {
    const incident = incidents.findLast((each) => each.model === model.name && model.detail.includes(each.summary));
    const advice = `${incident?.advice ?? ""} Once that is mended, reload the config to try the model again.`.trim();
    problems.push({
      why: `Model ${model.name} has failed: ${firstLine(incident?.summary ?? model.detail)}`,
      advice,
      incident,
    });
  }
  for (const { id, state, model } of status.replicas) {
    if (failedModels.some((each) => each.name === model)) continue;
    if (TROUBLED.includes(state)) add((each) => each.replica === id, { why: `Replica ${id} is ${state}` });
    if (OUT_OF_SERVICE.includes(state)) problems.push({ ...outOfService(status, id, state), isPlanned: true });
  }
  for (const { name, state } of status.workers) {
    if (TROUBLED.includes(state)) add((each) => each.worker === name, { why: `Worker ${name} is ${state}` });
  }
  if (status.preflight && status.state === "starting") add((each) => each.process === "preflight", null);
  if (status.state === "recovering" && !problems.length && status.detail) problems.push({ why: status.detail });
  return problems.filter(Boolean);
}

/** The whole text is further down the page. */
function firstLine(text) {
  const [first, ...others] = text.trim().split("\n");
  return others.length ? `${first} (and ${count(others.length, "more line")} below)` : first;
}

function problemFrom(incident) {
  return {
    why: `${sentence(firstLine(incident.summary))} ${sentence(incident.action)}`,
    advice: incident.advice,
    incident,
  };
}

function outOfService(status, id, state) {
  const restarts = status.commands.some(
    (each) => each.replica === id && each.action === "restart" && each.state === "running",
  );
  if (restarts)
    return { why: `Replica ${id} is being restarted on request`, advice: "Nothing. It comes back by itself." };
  return { why: `Replica ${id} is ${state} on request`, advice: "Resume it when the work on it is done." };
}
