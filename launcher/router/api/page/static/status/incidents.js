// The timeline of incidents, newest first.

import { byId, h } from "../dom.js";
import { ago, capital, count, moment, sentence, words } from "../format.js";
import { incidentKey, server } from "../monitor.js";
import { section, withCode } from "../widgets.js";

const AT_FIRST = 8;

let showsAll = false;
const opened = new Set(); // by key; these stay in the list while newer ones come

export function incidentsView(redraw) {
  const all = server.incidents.toReversed();
  const isShown = (incident, index) => showsAll || index < AT_FIRST || opened.has(incidentKey(incident));
  const rows = all.flatMap((incident, index) => [
    index === server.incidentCount && h("li", { key: "earlier", class: "earlier quiet" }, "Earlier runs"),
    isShown(incident, index) && incidentView(incident, redraw),
  ]);
  const onclick = () => {
    showsAll = !showsAll;
    redraw();
  };
  return section(
    "incidents",
    "Incidents",
    [
      all.length > 0 && h("span", { class: "quiet" }, `${server.incidentCount || "None"} in this run`),
      all.length > AT_FIRST && h("button", { onclick }, showsAll ? "Show fewer" : "Show more"),
    ],
    all.length
      ? h("ol", { class: "timeline card" }, rows)
      : h("p", { class: "empty card quiet" }, "None so far. A crash or a hang would be explained here."),
  );
}

export function ageOf(incident) {
  return server.time - Date.parse(incident.time) / 1000;
}

export function incidentLink(incident) {
  const onclick = (event) => {
    const details = [...byId("incidents").querySelectorAll("details")];
    const wanted = details.find((each) => each.dataset.key === incidentKey(incident));
    if (!wanted) return; // it is further down, and the link leads to the list
    event.preventDefault();
    wanted.open = true;
    wanted.firstChild.focus();
    wanted.scrollIntoView();
  };
  return h("a", { href: "#incidents", onclick }, "See the incident");
}

function incidentView(incident, redraw) {
  const key = incidentKey(incident);
  const ontoggle = (event) => {
    if (event.target.open) opened.add(key);
    else opened.delete(key);
    redraw();
  };
  const summary = h(
    "summary",
    null,
    h("span", { class: "incident-summary" }, capital(incident.summary)),
    h("span", { class: "incident-facts quiet" }, [incident.cause, incident.action].filter(Boolean).join(" · ")),
    h(
      "time",
      { class: "quiet", datetime: incident.time },
      h("span", null, moment(incident.time)),
      h("span", null, ago(ageOf(incident))),
    ),
  );
  const tone = incident.action.startsWith("gave up") ? "bad" : "warn";
  return h(
    "li",
    { key, class: tone },
    h("details", { "data-key": key, ontoggle }, summary, opened.has(key) && report(incident)),
  );
}

function report(incident) {
  const lines = incident.log_tail;
  const [action, remedy] = incident.action.split(/ with (?=\S+ = )/);
  const parts = [
    ["Cause", [h("code", null, incident.cause), circumstances(incident)]],
    ["Advice", incident.advice && withCode(incident.advice)],
    ["Action taken", sentence(action)],
    ["Remedy", remedy && h("code", null, remedy)],
    [
      "Evidence",
      incident.evidence.length > 0 &&
        h(
          "ul",
          null,
          incident.evidence.map((line) => h("li", null, line)),
        ),
    ],
    ["Last output", lines.length > 0 && verbatim(`The last ${count(lines.length, "line")}`, lines.join("\n"))],
    ["Stacks", incident.stack && verbatim("Stacks", incident.stack)],
  ];
  const given = parts.filter(([, content]) => content);
  return h(
    "dl",
    { class: "facts" },
    given.map(([term, content]) => [h("dt", null, term), h("dd", null, content)]),
  );
}

function circumstances(incident) {
  const facts = [
    incident.phase && `in phase ${words(incident.phase)}`,
    incident.signal,
    incident.exit_code !== null && `exit code ${incident.exit_code}`,
    [incident.process, incident.pid && `pid ${incident.pid}`].filter(Boolean).join(" "),
    incident.model && `model ${incident.model}`,
    incident.node && `on ${incident.node}`,
  ];
  return ` ${facts.filter(Boolean).join(" · ")}`;
}

/** It scrolls, so the keyboard must be able to reach it. */
function verbatim(label, text) {
  return h("pre", { tabindex: 0, role: "group", "aria-label": label }, text);
}
