// What trying a model means for each kind of model.
//
// A mode's `ask` fills in the last of the `turns`, and calls `onProgress` whenever there is more to show.

import { post, stream } from "../api.js";

const COMPLETION_TOKENS = 200; // a base model seldom ends by itself

const CHAT = {
  invitation: "Send a message, and the answer streams in here.",
  placeholder: "Message",
  enterSends: true,
  ask(model, turns, signal, onProgress) {
    const body = { model: model.name, messages: messagesOf(turns) };
    if (!model.isWorker) body.separate_reasoning = true; // another project's server may refuse the field
    return generate("v1/chat/completions", body, turns.at(-1), signal, onProgress);
  },
};

const COMPLETION = {
  invitation: "This model has no chat template, so it continues whatever text you give it.",
  placeholder: "The start of a text",
  enterSends: true,
  ask(model, turns, signal, onProgress) {
    const turn = turns.at(-1);
    const room = Math.floor((model.context ?? Infinity) / 2);
    const body = { model: model.name, prompt: turn.text, max_tokens: Math.min(COMPLETION_TOKENS, room) };
    return generate("v1/completions", body, turn, signal, onProgress);
  },
};

const EMBED = {
  invitation: "This model turns text into vectors. Give it a few lines, to see how close each is to the first.",
  placeholder: "One text on each line",
  async ask(model, turns, signal) {
    const turn = turns.at(-1);
    const texts = linesOf(turn.text);
    const { data } = await post("v1/embeddings", { model: model.name, input: texts }, signal);
    const [first, ...others] = data.map((entry) => entry.embedding);
    const start = first.slice(0, 4).map((value) => value.toFixed(4));
    turn.answer = `${first.length} dimensions: [${start.join(", ")}, …]`;
    turn.scoresTitle = "Cosine similarity to the first line";
    turn.scores = others.map((vector, index) => ({ text: texts[index + 1], score: cosine(first, vector) }));
  },
};

const RERANK = {
  invitation: "This model ranks documents. Give it a query on the first line, and a document on each of the others.",
  placeholder: "A query, then one document on each line",
  async ask(model, turns, signal) {
    const turn = turns.at(-1);
    const [query, ...documents] = linesOf(turn.text);
    if (!documents.length) throw new Error("Add at least one document, on a line below the query.");
    const { results } = await post("v1/rerank", { model: model.name, query, documents }, signal);
    turn.scoresTitle = "Relevance, best first";
    turn.scores = results.map((result) => ({ text: documents[result.index], score: result.relevance_score }));
  },
};

export function modeOf(model) {
  if (model?.task === "embed") return EMBED;
  if (model?.task === "rerank") return RERANK;
  return model?.task === "generate" && !model.has_chat_template ? COMPLETION : CHAT;
}

function messagesOf(turns) {
  const messages = turns.flatMap((turn) => [
    { role: "user", content: contentOf(turn) },
    { role: "assistant", content: turn.answer },
  ]);
  return messages.slice(0, -1);
}

function contentOf({ text, images }) {
  if (!images.length) return text;
  const parts = images.map(({ url }) => ({ type: "image_url", image_url: { url } }));
  return text ? [...parts, { type: "text", text }] : parts;
}

async function generate(path, body, turn, signal, onProgress) {
  const began = performance.now();
  for await (const chunk of stream(path, { ...body, stream: true, stream_options: { include_usage: true } }, signal)) {
    const choice = chunk.choices?.[0] ?? {};
    turn.answer += choice.delta?.content ?? choice.text ?? "";
    turn.reasoning += choice.delta?.reasoning_content ?? choice.delta?.reasoning ?? "";
    turn.finishReason = choice.finish_reason ?? turn.finishReason;
    turn.tokens = chunk.usage?.completion_tokens ?? turn.tokens;
    turn.seconds = (performance.now() - began) / 1000;
    if (turn.answer || turn.reasoning) turn.firstTokenSeconds ??= turn.seconds;
    onProgress();
  }
}

function linesOf(text) {
  return text.split("\n").filter((line) => line.trim());
}

function cosine(a, b) {
  const dot = (x, y) => x.reduce((sum, value, index) => sum + value * y[index], 0);
  return dot(a, b) / Math.sqrt(dot(a, a) * dot(b, b));
}
