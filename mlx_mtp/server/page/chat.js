// The conversation, as data that can be stored. It draws nothing.
//
// A turn is { question, parent, compared, replies }. `parent` is the index of the turn that it
// follows, or -1. A reply is { model, reasoning_content, content, timings, progress, end, advice }.
// Each of its two texts is { text, drafted }, where `drafted` has a "1" or "0" for each character.
// `end` is missing while it runs, and then "whole", "cut", "full", "stopped" or "failed".

import { connection, getJson, stream } from "./connection.js";

const COMPARE_TOKENS = 256;
const EXAMPLE = "Write a Python function that merges two sorted lists.";
const STORED = "chat 1"; // the number is the version of the format above
const TEXTS = ["reasoning_content", "content"];

// `running` is the AbortController of the last turn, until that ends. `unsaved` is set when the
// browser has no room for the chat. Each change sends a "change" event.
export const chat = Object.assign(new EventTarget(), { turns: restore(), running: null });

export function send(question, model) {
  const parent = chat.turns.findLastIndex(answerOf);
  return run({ question, parent, compared: false }, (ask) => ask({ model }));
}

// Without a question, the last one is asked again from the same start. After its own answer,
// the drafts would copy that answer and seem much faster than they are.
export function compare(question, model) {
  const last = question ? null : chat.turns.at(-1);
  const parent = last ? last.parent : chat.turns.findLastIndex(answerOf);
  const fields = { model, seed: Math.floor(Math.random() * 2 ** 31), max_tokens: COMPARE_TOKENS };
  const turn = { question: question || (last?.question ?? EXAMPLE), parent, compared: true };
  return run(turn, async (ask) => {
    if (ranToEnd(await ask({ ...fields, depth: 0 }))) await ask(fields);
  });
}

export function stop() {
  chat.running?.abort();
}

export function reset() {
  stop();
  chat.turns = [];
  save();
}

export function save() {
  try {
    sessionStorage.setItem(STORED, JSON.stringify(chat.turns));
    chat.unsaved = false;
  } catch {
    chat.unsaved = true;
  }
  changed();
}

export const ranToEnd = (reply) => ["whole", "cut", "full"].includes(reply?.end);

// A turn with no answer is shown, but the model is not told of it.
export function answerOf(turn) {
  return turn.replies.find((reply) => reply.content.text || reply.end === "whole");
}

function restore() {
  const turns = JSON.parse(sessionStorage.getItem(STORED)) ?? [];
  for (const reply of turns.flatMap((turn) => turn.replies)) reply.end ??= "stopped";
  return turns;
}

function changed() {
  chat.dispatchEvent(new Event("change"));
}

// `work` gets a function that adds one reply to the turn.
async function run(start, work) {
  const turn = { ...start, replies: [] };
  const messages = messagesFor(turn);
  chat.turns.push(turn);
  chat.running = new AbortController();
  await work((fields) => addReply(turn, { ...fields, messages }));
  chat.running = null;
  save();
  return turn;
}

function messagesFor(turn) {
  const messages = [{ role: "user", content: turn.question }];
  for (let earlier = turn; (earlier = chat.turns[earlier.parent]); ) {
    const { content, reasoning_content: reasoning } = answerOf(earlier);
    messages.unshift(
      { role: "user", content: earlier.question },
      { role: "assistant", content: content.text, reasoning_content: reasoning.text || undefined },
    );
  }
  return messages;
}

async function addReply(turn, fields) {
  const { signal } = chat.running;
  const reply = { model: fields.model };
  for (const name of TEXTS) reply[name] = { text: "", drafted: "" };
  turn.replies.push(reply);
  changed();
  try {
    const request = { ...fields, return_progress: true, timings_per_token: true };
    let reason;
    for await (const chunk of stream("v1/chat/completions", request, signal)) {
      addChunk(reply, chunk);
      reason ??= chunk.choices[0].finish_reason;
      changed();
    }
    Object.assign(reply, reason === "length" ? await whyCut(turn, reply, signal) : { end: "whole" });
  } catch (error) {
    Object.assign(reply, signal.aborted ? { end: "stopped" } : whyFailed(turn, error));
  }
  return reply;
}

function addChunk(reply, { choices, timings, prompt_progress: progress }) {
  // Each token has its own chunk, so the count rises exactly with an accepted draft.
  const drafted = timings?.draft_n_accepted > (reply.timings?.draft_n_accepted ?? 0);
  for (const name of TEXTS) {
    const text = choices[0].delta[name] ?? "";
    reply[name].text += text;
    reply[name].drafted += (drafted ? "1" : "0").repeat(text.length);
  }
  if (progress) reply.progress = progress;
  if (timings) reply.timings = { ...reply.timings, ...timings };
  reply.hadCompany ||= connection.status?.requests.length > 1;
}

async function whyCut(turn, { model, timings }, signal) {
  const props = await getJson(`props?${new URLSearchParams({ model })}`, { signal });
  const { n_ctx: context, params } = props.default_generation_settings;
  const written = timings.predicted_n;
  if (context && timings.cache_n + timings.prompt_n + written >= context) {
    const cure = "Start a new chat, or serve it with a larger --ctx-size if the model allows one.";
    return { end: "full", advice: `Cut: the chat fills the context of ${context} tokens. ${cure}` };
  }
  if (turn.compared && written === COMPARE_TOKENS) {
    return { end: "cut", advice: `Cut: a comparison ends at ${written} tokens.` };
  }
  const flag = written === params.max_tokens ? "--max-tokens" : "--memory-limit";
  const cure = `Ask it to go on, or raise ${flag}.`;
  return { end: "cut", advice: `Cut at ${written} tokens, the server's limit. ${cure}` };
}

function whyFailed(turn, { message, code }) {
  const earlier = chat.turns[turn.parent];
  if (code === "invalid_api_key") {
    message = "the server needs its API key; enter it above, and ask again";
  } else if (code === "context_length_exceeded" && earlier) {
    const full = answerOf(earlier).end === "full";
    message = full ? "the chat fills the context; start a new chat" : `${message}, or start a new chat`;
  }
  return { end: "failed", advice: `Failed: ${message}.` };
}
