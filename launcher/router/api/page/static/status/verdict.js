// Decides what the top of the page says: is the server healthy, and if not, why, and what should be done?

import { count, sentence } from "../format.js";
import { incidentsOfThisRun } from "../monitor.js";

const SERVING = ["ready", "degraded"];
const TROUBLED = ["recovering", "failed"];
const OUT_OF_SERVICE = ["draining", "drained"];
const RELOADING = ["checking", "starting", "draining"];
const NOT_LOADED = ["unloaded", "starting", "draining"]; // for a model, none of these is a fault
const REQUESTS_WAIT = "Requests wait, and go on when one is back.";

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
      return nothingServes(status, problems);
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
  if (areAllPlanned(problems)) return verdict("idle", "In maintenance", whatServes(status), problems);
  return verdict("warn", "Degraded", whatServes(status), explained(status, problems));
}

function nothingServes(status, problems) {
  if (status.models.length && status.models.every((model) => model.state === "failed")) {
    return verdict("bad", "Down", "No replica serves, and none comes back by itself. Requests are refused.", problems);
  }
  const summary = `No replica serves now. ${REQUESTS_WAIT}`;
  if (areAllPlanned(problems)) return verdict("idle", "In maintenance", summary, problems);
  return verdict("warn", "Recovering", summary, explained(status, problems));
}

function areAllPlanned(problems) {
  return problems.length > 0 && problems.every((problem) => problem.isPlanned);
}

function explained(status, problems) {
  return problems.length || !status.detail ? problems : [{ why: status.detail }];
}

function failed(status) {
  const incident = incidentsOfThisRun().findLast((each) => status.detail.includes(each.summary));
  const problem = incident ? problemFrom(incident) : { why: status.detail };
  return verdict("bad", "Failed", "The launcher has given up.", [withNextStep(problem, "start the server again")]);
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
  const loaded = models.filter((model) => !NOT_LOADED.includes(model.state));
  const theirReplicas = replicas.filter((replica) => loaded.some((model) => model.name === replica.model));
  const running = workers.filter((worker) => !["unloaded", "exited"].includes(worker.state));
  const serves = (units) => units.some((unit) => SERVING.includes(unit.state));
  const which = loaded.length === 1 ? loaded[0].name : howMany(loaded, "model");
  const served = [
    serves(theirReplicas) && `${which} on ${howMany(theirReplicas, "replica")}`,
    serves(running) && howMany(running, "worker"),
  ].filter(Boolean);
  const loading = models.filter((model) => model.state === "starting").map((model) => model.name);
  const onDemand = models.length - loaded.length - loading.length;
  const sentences = [
    served.length > 0 && `Serving ${served.join(", and ")}.`,
    !served.length && serves(loaded) && `No replica takes new requests. ${REQUESTS_WAIT}`,
    loading.length > 0 && `Loading ${loading.join(", ")}.`,
    onDemand > 0 && `${count(onDemand, "model")} will load on demand.`,
  ];
  return sentences.filter(Boolean).join(" ");
}

function howMany(units, noun) {
  const serving = units.filter((unit) => SERVING.includes(unit.state)).length;
  return serving === units.length ? count(serving, noun) : `${serving} of ${count(units.length, noun)}`;
}

function problemsOf(status) {
  const incidents = incidentsOfThisRun();
  const problems = [];
  const latest = (isAbout, otherwise) => {
    const incident = incidents.findLast(isAbout);
    return incident ? problemFrom(incident) : otherwise;
  };

  const failedModels = status.models.filter((model) => model.state === "failed");
  for (const model of failedModels) problems.push(failedModel(status, model));
  for (const { id, state, model } of status.replicas) {
    if (failedModels.some((each) => each.name === model)) continue;
    if (!TROUBLED.includes(state)) {
      problems.push(plannedWork(status, id, state));
      continue;
    }
    const problem = latest((each) => each.replica === id, { why: `Replica ${id} is ${state}` });
    problems.push(state === "failed" ? withNextStep(problem, `restart replica ${id}`) : problem);
  }
  for (const { name, state } of status.workers) {
    if (TROUBLED.includes(state)) {
      problems.push(latest((each) => each.worker === name, { why: `Worker ${name} is ${state}` }));
    }
  }
  if (status.preflight && status.state === "starting") problems.push(latest((each) => each.process === "preflight"));
  return problems.filter(Boolean);
}

function failedModel(status, { name, detail }) {
  const incident = incidentsOfThisRun().findLast((each) => each.model === name && detail.includes(each.summary));
  const why = `Model ${name} has failed: ${firstLine(incident?.summary ?? detail)}`;
  const problem = withNextStep({ why, advice: incident?.advice, incident }, "reload the config to try the model again");
  const drained = status.replicas.find((replica) => replica.model === name && replica.state === "drained");
  if (drained) problem.advice = `Replica ${drained.id} is drained; resume it to serve again. ${problem.advice}`;
  return problem;
}

function withNextStep(problem, step) {
  return { ...problem, advice: `${problem.advice ?? ""} Once that is mended, ${step}.`.trim() };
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

function plannedWork(status, id, state) {
  const command = status.commands.findLast((each) => each.replica === id && each.state === "running");
  const planned = (what, advice) => ({ why: `Replica ${id} is ${what} on request`, advice, isPlanned: true });
  if (state !== "ready" && command && command.action !== "drain") {
    return planned(command.action === "restart" ? "restarting" : "resuming", "Nothing. It comes back by itself.");
  }
  return OUT_OF_SERVICE.includes(state) && planned(state, "Resume it when the work on it is done.");
}
