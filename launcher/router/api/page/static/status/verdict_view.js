// The top of the page: the verdict, what is loading, and what else an operator should know.

import { h } from "../dom.js";
import { ago, capital, percent, sentence, words } from "../format.js";
import { incidentsOfThisRun, server } from "../monitor.js";
import { bar, mark, withCode } from "../widgets.js";
import { deviceLabel } from "./devices.js";
import { ageOf, incidentLink } from "./incidents.js";
import { isReloading } from "./verdict.js";

const RECENT_SECONDS = 15 * 60;
const PROBLEMS_SHOWN = 4;

export function verdictView(verdict) {
  const { status } = server;
  const isWorking = server.link === "live" && !["draining", "failed"].includes(status.state);
  const progress = isWorking ? progressRows(status) : [];
  const notes = notesOf(status, verdict);
  const unshown = verdict.problems.length - PROBLEMS_SHOWN;
  return h(
    "section",
    { key: "verdict", id: "verdict", class: `verdict card ${verdict.tone}`, "aria-label": "Verdict" },
    h(
      "div",
      { class: "verdict-head" },
      mark(verdict.tone),
      h("div", null, h("h1", null, verdict.title), h("p", null, verdict.summary)),
    ),
    verdict.problems.slice(0, PROBLEMS_SHOWN).map(problemView),
    unshown > 0 && h("p", { class: "verdict-part quiet" }, `And ${unshown} more, which are marked below.`),
    progress.length > 0 && h("div", { key: "progress", class: "verdict-part progress" }, progress),
    notes.length > 0 && h("ul", { class: "verdict-part notes" }, notes),
  );
}

function problemView({ why, whyTitle = "Why", advice, incident }) {
  return h(
    "dl",
    { class: "verdict-part facts" },
    why && [h("dt", null, whyTitle), h("dd", null, withCode(sentence(why)), " ", incident && incidentLink(incident))],
    advice && [h("dt", null, "What to do"), h("dd", null, withCode(advice))],
  );
}

function progressRows(status) {
  const { preflight } = status;
  const rows = preflight
    ? [progressRow(preflight.phase === "downloading" ? "Model files" : "Preflight", preflight)]
    : [];
  const isComing = (replica) => ["starting", "recovering"].includes(replica.state);
  for (const replica of status.replicas.filter(isComing)) {
    rows.push(progressRow(`Replica ${replica.id}`, slowest(replica.shards)));
  }
  for (const replica of isReloading(status) ? status.reload.replicas.filter(isComing) : []) {
    rows.push(progressRow(`New replica ${replica.id}`, slowest(replica.shards)));
  }
  return rows;
}

function slowest(shards) {
  const unready = shards.filter((shard) => shard.phase !== "serving");
  return unready.toSorted((a, b) => (a.progress ?? 1) - (b.progress ?? 1))[0] ?? { phase: "waiting", progress: null };
}

function progressRow(name, { phase, progress }) {
  return h(
    "div",
    { key: name },
    h("strong", null, name),
    bar("progressbar", `${name}: ${words(phase)}`, progress),
    h("span", { class: "quiet" }, capital(words(phase)), progress !== null && ` ${percent(progress)}`),
  );
}

function notesOf(status, verdict) {
  const notes = [];
  const add = (tone, ...content) => notes.push(h("li", null, mark(tone), h("span", null, content)));

  const latest = incidentsOfThisRun().at(-1);
  if (latest && !verdict.problems.length && ageOf(latest) < RECENT_SECONDS) {
    add("warn", `Last incident, ${ago(ageOf(latest))}: ${sentence(latest.summary)} `, incidentLink(latest));
  }
  if (status.reload?.state === "failed") {
    add("bad", "The last reload failed, so the config before it still applies: ", withCode(status.reload.detail));
  }
  if (isReloading(status) && verdict.title !== "Reloading") add("busy", "A reload is under way.");
  for (const { setting, value, reason, model } of status.remedies) {
    const whose = model && status.models.length > 1 ? ` for ${model}` : "";
    add("warn", `A remedy is in force${whose}: `, h("code", null, `${setting} = ${value}`), `, after ${reason}.`);
  }
  for (const device of status.devices.filter((each) => each.state === "retired")) {
    add("bad", `${deviceLabel(device.id)} is retired: ${sentence(device.detail)}`);
  }
  if (status.installed_version !== status.version) {
    const installed = status.installed_version || "none";
    add("warn", `Version ${status.version} runs, and ${installed} is installed. Restart the server to change.`);
  }
  return notes;
}
