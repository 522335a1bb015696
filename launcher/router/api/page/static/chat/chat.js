// The chat: which model it is with, the message being written, and sending and stopping.

import { byId, h, render } from "../dom.js";
import { sentence } from "../format.js";
import { server } from "../monitor.js";
import { IMAGE_TYPES, readImage } from "./images.js";
import { modeOf } from "./modes.js";
import { transcriptView } from "./transcript.js";

const NEAR_THE_END_PIXELS = 40;

const choice = byId("chat-model");
const log = byId("chat-log");
const input = byId("chat-text");
const files = byId("chat-files");

const conversations = new Map(); // by a model's name, its turns
let images = []; // of the message being written
let problem = "";
let running = null; // the AbortController of the request under way
let isDrawPending = false;

export function drawChat() {
  const models = modelsToTry();
  render(
    choice,
    models.map(({ name }) => h("option", { key: name, value: name }, name)),
  );
  const model = chosenModel();
  const mode = modeOf(model);
  const followsTheEnd = log.scrollHeight - log.scrollTop - log.clientHeight < NEAR_THE_END_PIXELS;
  render(log, transcriptView(turnsOf(model), model ? mode.invitation : "There is no model to try.", whyWaiting(model)));

  input.placeholder = mode.placeholder;
  byId("chat-attach").hidden = !takesImages(model);
  render(byId("chat-images"), images.map(attachmentView));
  render(byId("chat-problem"), sentence(problem));
  render(byId("chat-keys"), mode.enterSends ? "Enter sends" : "Ctrl+Enter sends");
  render(byId("chat-send"), running ? "Stop" : "Send");
  if (followsTheEnd) log.scrollTop = log.scrollHeight; // last, since the composer may have grown
}

/** Models, their adapters and routed workers' models, without aliases. */
function modelsToTry() {
  const { models } = server.status;
  if (!server.names.length) return models;
  const entries = server.names.filter((entry) => entry.id === entry.root || entry.parent);
  return entries.map((entry) => {
    const model = models.find((each) => each.name === entry.root);
    return { ...model, name: entry.id, context: entry.max_model_len, isWorker: !model };
  });
}

function chosenModel() {
  return modelsToTry().find((model) => model.name === choice.value);
}

function turnsOf(model) {
  return conversations.get(model?.name) ?? [];
}

/** Nothing is known of a worker's model, so it may try. */
function takesImages(model) {
  return Boolean(model?.takes_images || model?.isWorker);
}

function whyWaiting(model) {
  if (model?.state === "recovering") return "The model is recovering. The answer goes on when it is back.";
  return ["starting", "unloaded"].includes(model?.state) ? "The model is loading…" : "";
}

function attachmentView(image) {
  const onclick = () => {
    images = images.filter((each) => each !== image);
    input.focus();
    drawChat();
  };
  const props = { type: "button", "aria-label": `Remove ${image.name}`, onclick };
  return h("button", props, h("img", { src: image.url, alt: "" }), h("span", null, "×"));
}

/** Tokens can come faster than frames. */
function drawSoon() {
  if (isDrawPending) return;
  isDrawPending = true;
  requestAnimationFrame(() => {
    isDrawPending = false;
    drawChat();
  });
}

async function send() {
  const model = chosenModel();
  if (!model || running || !(input.value.trim() || images.length)) return;
  if (images.length && !takesImages(model)) {
    problem = "This model takes no images. Remove them, or choose another model.";
    drawChat();
    return;
  }
  const turn = { text: input.value, images, answer: "", reasoning: "", state: "running" };
  const turns = [...turnsOf(model), turn];
  conversations.set(model.name, turns);
  input.value = "";
  images = [];
  problem = "";
  running = new AbortController();
  drawChat();
  log.scrollTop = log.scrollHeight;
  try {
    await modeOf(model).ask(model, turns, running.signal, drawSoon);
    turn.state = "done";
  } catch (error) {
    turn.state = running.signal.aborted ? "stopped" : "failed";
    if (turn.state === "failed") noteFailure(model, turn, error.message);
  }
  running = null;
  drawChat();
}

/** A message that was refused goes back to be edited, since it would have every later one refused too. */
function noteFailure(model, turn, message) {
  if (turn.answer || turn.reasoning) {
    turn.problem = message;
    return;
  }
  conversations.set(
    model.name,
    turnsOf(model).filter((each) => each !== turn),
  );
  input.value = [turn.text, input.value].filter(Boolean).join("\n");
  images = [...turn.images, ...images];
  problem = message;
}

async function attach(given) {
  const results = await Promise.allSettled(given.map(readImage));
  images = [...images, ...results.flatMap((result) => result.value ?? [])];
  problem = results.flatMap((result) => result.reason?.message ?? []).join(" ");
  drawChat();
}

byId("chat-form").onsubmit = (event) => {
  event.preventDefault();
  if (running) running.abort();
  else send();
};

byId("chat").onkeydown = (event) => {
  if (event.key === "Escape") running?.abort();
};

input.onkeydown = (event) => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  if (!modeOf(chosenModel()).enterSends && !event.ctrlKey && !event.metaKey) return;
  event.preventDefault();
  send();
};

input.onpaste = (event) => {
  const pasted = [...event.clipboardData.files];
  if (pasted.length && takesImages(chosenModel())) attach(pasted);
};

files.accept = IMAGE_TYPES.join(",");
files.onchange = () => {
  attach([...files.files]);
  files.value = ""; // so that the same file can be chosen again
};

byId("chat-attach").onclick = () => files.click();

byId("chat-clear").onclick = () => {
  running?.abort();
  conversations.delete(choice.value);
  problem = "";
  drawChat();
};

choice.onchange = () => {
  problem = "";
  drawChat();
};
