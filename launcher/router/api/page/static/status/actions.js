// Drain, resume, restart and reload: their buttons, the question before each, and its outcome.

import { post } from "../api.js";
import { byId, h, render } from "../dom.js";
import { sentence } from "../format.js";
import { server } from "../monitor.js";
import { mark, toneOf, withCode } from "../widgets.js";

const SUCCESS_SHOWN_MS = 8000;
const UNSETTLED = ["running", "unknown"];
const ACTIONS = {
  drain: {
    label: "Drain",
    effect: "It gets no new requests, and stays out of service until you resume it. No request fails.",
    running: "Draining",
    done: "Drained",
  },
  resume: { label: "Resume", effect: "It goes back into service.", running: "Resuming", done: "Resumed" },
  restart: {
    label: "Restart",
    effect: "Its shards are replaced, and load the model again. No request fails, but some may wait.",
    running: "Restarting",
    done: "Restarted",
  },
  reload: {
    label: "Reload",
    effect:
      "The server reads its config again and applies the changes; an unchanged config replaces every replica. " +
      "No request fails. If the reload does, the present config stays.",
    running: "Reloading",
    done: "Reloaded",
  },
};

let outcomes = []; // of the commands that this page has given; each is an AdminCommand with a `serial`
let lastSerial = 0;

/** It can be focused even while it does nothing, so that the keyboard's place survives a lost connection. */
export function actionButton(action, replica) {
  const { label } = ACTIONS[action];
  const isAllowed = server.access.admin && server.link === "live";
  const props = {
    "aria-label": replica && `${label} replica ${replica.id}`,
    "aria-disabled": !isAllowed && "true",
    "aria-describedby": !server.access.admin && "no-actions",
    onclick: isAllowed ? () => confirm(action, replica?.id ?? null) : null,
  };
  return h("button", props, replica ? label : "Reload config");
}

export function whyNoActions() {
  const { admin, reason } = server.access;
  return !admin && h("p", { id: "no-actions", class: "section-note quiet" }, "Actions are off: ", withCode(reason));
}

export function drawOutcomes() {
  for (const outcome of outcomes.filter((each) => UNSETTLED.includes(each.state) && each.id)) follow(outcome);
  render(byId("outcomes"), outcomes.map(outcomeView));
}

function objectOf(replica) {
  return replica === null ? "the config" : `replica ${replica}`;
}

function confirm(action, replica) {
  const dialog = byId("confirm");
  const { label, effect } = ACTIONS[action];
  const agree = () => {
    dialog.close();
    give(action, replica);
  };
  render(
    dialog,
    h("h2", { id: "confirm-title" }, `${label} ${objectOf(replica)}?`),
    h("p", { id: "confirm-text" }, effect),
    h(
      "div",
      { class: "buttons" },
      h("button", { onclick: () => dialog.close() }, "Cancel"),
      h("button", { class: "primary", onclick: agree }, label),
    ),
  );
  dialog.showModal();
}

async function give(action, replica) {
  const outcome = { serial: ++lastSerial, action, replica, state: "running", detail: "" };
  outcomes = [...outcomes.filter((each) => each.state === "running"), outcome];
  drawOutcomes();
  try {
    update(outcome, await post(replica === null ? "admin/reload" : `admin/replicas/${replica}/${action}`));
  } catch (error) {
    const isRefusal = error.status >= 400 && error.status < 500; // after a proxy's 504, say, it may run all the same
    update(outcome, { state: isRefusal ? "refused" : "unknown", detail: error.message });
  }
  drawOutcomes();
}

function follow(outcome) {
  const command = server.status.commands.find((each) => each.id === outcome.id);
  if (command && command.state !== "running") update(outcome, command);
  else if (server.link === "lost") update(outcome, { state: "unknown", detail: "The server was lost meanwhile." });
  else if (command) update(outcome, { ...command, wasListed: true });
  else if (outcome.wasListed) update(outcome, { state: "unknown", detail: "The server no longer knows of it." });
}

function update(outcome, command) {
  Object.assign(outcome, command);
  if (outcome.state === "done") setTimeout(() => dismiss(outcome), SUCCESS_SHOWN_MS);
}

function dismiss(outcome) {
  outcomes = outcomes.filter((each) => each !== outcome);
  drawOutcomes();
}

function outcomeView(outcome) {
  const { running, done } = ACTIONS[outcome.action];
  const object = objectOf(outcome.replica);
  const titles = {
    running: `${running} ${object}…`,
    done: `${done} ${object}`,
    failed: `${running} ${object} failed`,
    refused: `Cannot ${outcome.action} ${object}`,
    unknown: `${running} ${object}: the outcome is unknown`,
  };
  return h(
    "div",
    { key: outcome.serial, class: "outcome card" },
    mark(toneOf(outcome.state)),
    h(
      "div",
      null,
      h("strong", null, titles[outcome.state]),
      outcome.detail && h("p", null, withCode(sentence(outcome.detail))),
    ),
    h("button", { class: "plain", "aria-label": "Dismiss", onclick: () => dismiss(outcome) }, "×"),
  );
}
