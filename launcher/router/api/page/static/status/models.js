// The models with their replicas and shards, and the workers.

import { h } from "../dom.js";
import { bytes, capital, count, percent, sentence, words } from "../format.js";
import { server } from "../monitor.js";
import { badge, section, withCode } from "../widgets.js";
import { actionButton, whyNoActions } from "./actions.js";
import { deviceLabel } from "./devices.js";

const TASKS = { generate: "Text generation", embed: "Embeddings", rerank: "Reranking" };

export function modelsView() {
  const { models, spares, state } = server.status;
  if (!models.length) return null;
  const hasSpares = spares.length > 0 && state !== "starting"; // at first they are the shards to come
  const warm = spares.filter((spare) => spare.phase === "waiting").length;
  return section(
    "models",
    models.length > 1 ? "Models" : "Model",
    [hasSpares && h("span", { class: "quiet" }, `${count(warm, "spare")} ready`), actionButton("reload")],
    whyNoActions(),
    models.map(modelView),
  );
}

export function workersView() {
  const { models, workers } = server.status;
  if (!workers.length) return null;
  return section(
    "workers",
    "Workers",
    !models.length && actionButton("reload"),
    !models.length && whyNoActions(),
    h("ul", { class: "card rows" }, workers.map(workerView)),
  );
}

function modelView(model) {
  const replicas = server.status.replicas.filter((replica) => replica.model === model.name);
  const task = model.takes_images ? `${TASKS[model.task]}, takes images` : TASKS[model.task];
  const detail = model.state === "unloaded" ? "It loads at its first request." : model.detail;
  return h(
    "article",
    { key: model.name, class: "model card", "aria-label": model.name },
    h(
      "div",
      { class: "model-head" },
      h("h3", null, model.name),
      h("span", { class: "quiet" }, task),
      badge(model.state),
    ),
    detail &&
      (!replicas.length || model.state === "failed") &&
      h("p", { class: "model-detail quiet" }, withCode(sentence(detail))),
    replicas.length > 0 && h("ul", { class: "rows" }, replicas.map(replicaView)),
  );
}

function replicaView(replica) {
  const isOut = ["draining", "drained"].includes(replica.state);
  const hasManyNodes = server.status.replicas.some((other) => other.node !== replica.node);
  const facts = [hasManyNodes && replica.node, replica.restarts > 0 && count(replica.restarts, "restart")];
  return h(
    "li",
    { key: replica.id, class: "replica", "aria-label": `Replica ${replica.id}` },
    h(
      "div",
      { class: "row" },
      h("h4", null, `Replica ${replica.id}`),
      badge(replica.state),
      h("span", { class: "quiet" }, facts.filter(Boolean).join(" · ")),
    ),
    h("div", { class: "buttons" }, actionButton(isOut ? "resume" : "drain", replica), actionButton("restart", replica)),
    replica.shards.length > 0 && h("ul", { class: "shards" }, replica.shards.map(shardView)),
  );
}

function shardView(shard) {
  const phase = capital(words(shard.phase)) + (shard.progress ? ` ${percent(shard.progress)}` : "");
  const backend = shard.attention === "cpu" ? shard.cpu_isa : shard.attention;
  const cells = [
    `Shard ${shard.rank ?? ""}`,
    phase,
    [shard.device && deviceLabel(shard.device), backend].filter(Boolean).join(" · "),
    shard.memory_bytes ? `${bytes(shard.memory_bytes)} RAM` : "",
    shard.pid ? `pid ${shard.pid}` : "",
  ];
  return h(
    "li",
    null,
    cells.map((cell) => h("span", null, cell)),
  );
}

function workerView(worker) {
  const facts = [worker.restarts > 0 && count(worker.restarts, "restart"), worker.pid && `pid ${worker.pid}`];
  return h(
    "li",
    { key: worker.name, class: "row" },
    h("h3", null, worker.name),
    badge(worker.state),
    h("span", { class: "quiet" }, facts.filter(Boolean).join(" · ")),
  );
}
