// Text from the user, the model and the server reaches the page only as text nodes.

const POLL_MS = 500;
const COMPARE_TOKENS = 256;
const EXAMPLE = "Write a Python function that merges two sorted lists.";

const $ = (id) => document.getElementById(id);
const percent = (part, whole) => (whole ? `${Math.round((100 * part) / whole)}%` : "–");
const size = (n) => (n >= 1e9 ? `${(n / 1e9).toFixed(1)} GB` : `${Math.round(n / 1e6)} MB`);

let messages = [];
let running = null; // the AbortController of the reply that is being written
let key = sessionStorage.getItem("key");

function element(tag, className, ...children) {
  const made = document.createElement(tag);
  made.className = className;
  made.append(...children);
  return made;
}

function bar(value, max) {
  return Object.assign(element("progress", ""), { max, value });
}

async function call(path, options = {}) {
  // A header takes bytes, and the server compares the key as UTF-8.
  const bytes = key && String.fromCharCode(...new TextEncoder().encode(key));
  const headers = key ? { Authorization: `Bearer ${bytes}` } : {};
  const response = await fetch(path, { ...options, headers });
  $("login").hidden = response.status !== 401;
  if (!response.ok) throw new Error((await response.json()).error.message);
  return response;
}

// The chat

async function* chunks(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let rest = "";
  for (let read; !(read = await reader.read()).done; ) {
    const lines = (rest + read.value).split("\n");
    rest = lines.pop();
    for (const line of lines) {
      if (line === "data: [DONE]") return;
      if (!line.startsWith("data: ")) continue;
      const chunk = JSON.parse(line.slice("data: ".length));
      if (chunk.error) throw new Error(chunk.error.message);
      yield chunk;
    }
  }
  throw new Error("the server closed the connection");
}

function write(place, text, drafted) {
  if (!drafted) place.append(text);
  else if (place.lastChild?.nodeName === "MARK") place.lastChild.append(text);
  else place.append(element("mark", "", text));
}

function showFigures(timings) {
  // The first token's time is the prompt's, so it has no speed of its own.
  if (timings.predicted_n > 1) $("speed").textContent = timings.predicted_per_second.toFixed(1);
  $("acceptance").textContent = percent(timings.draft_n_accepted, timings.draft_n);
  if ("draft_depth" in timings) $("depth").textContent = timings.draft_depth;
}

// Streams a reply into `place` and into `message`, and returns its last timings.
async function reply(place, message, fields, title = "") {
  const parts = { reasoning_content: element("div", "reasoning"), content: element("div", "text") };
  const note = element("div", "note", `${title}Waiting for the model…`);
  place.append(element("div", "reply", parts.reasoning_content, parts.content, note));
  const chat = $("chat");
  const shown = { stream: true, return_progress: true, timings_per_token: true };
  const body = JSON.stringify({ model: $("model").value, ...shown, ...fields });
  let timings = { draft_n_accepted: 0 };
  try {
    const response = await call("v1/chat/completions", { method: "POST", body, signal: running.signal });
    for await (const chunk of chunks(response)) {
      const following = chat.scrollHeight - chat.scrollTop - chat.clientHeight < 80;
      if (chunk.prompt_progress) {
        const { processed, total } = chunk.prompt_progress;
        note.replaceChildren(`${title}Reading the prompt`, bar(processed, total));
      }
      if (!chunk.timings) continue;
      // Each token has its own chunk, so the count rises exactly with an accepted draft.
      const drafted = chunk.timings.draft_n_accepted > timings.draft_n_accepted;
      for (const [field, part] of Object.entries(parts)) {
        const text = chunk.choices[0].delta[field];
        if (!text) continue;
        write(part, text, drafted);
        message[field] = (message[field] ?? "") + text;
      }
      showFigures((timings = chunk.timings));
      const speed = timings.predicted_n > 1 ? ` at ${timings.predicted_per_second.toFixed(1)}/s` : "";
      const drafts = `${timings.draft_n_accepted} of ${timings.draft_n} drafts accepted`;
      note.textContent = `${title}${timings.predicted_n} tokens${speed}, ${drafts}`;
      if (following) chat.scrollTop = chat.scrollHeight;
    }
  } catch (error) {
    const stopped = error.name === "AbortError";
    note.replaceChildren(stopped ? "Stopped." : element("span", "error", error.message));
    return null;
  }
  return timings;
}

async function send(question) {
  const answer = { role: "assistant", content: "" };
  const history = messages;
  const whole = await reply($("chat"), answer, { messages: [...history, question] });
  // A reply that was cut short stays in the conversation. A refused message does not.
  if (whole || answer.content) history.push(question, answer);
  else $("message").value ||= question.content;
}

// The two runs have one seed, and neither is a turn of the conversation.
async function compare(question) {
  const pair = element("div", "pair");
  $("chat").append(pair);
  const seed = Math.floor(Math.random() * 2 ** 31);
  const fields = { messages: [...messages, question], seed, max_tokens: COMPARE_TOKENS };
  const [plainText, draftedText] = [{}, {}];
  const plain = await reply(pair, plainText, { ...fields, depth: 0 }, "No drafts: ");
  const drafted = plain && (await reply(pair, draftedText, fields, "With drafts: "));
  if (!drafted) return;
  const [before, after] = [plain.predicted_per_second, drafted.predicted_per_second];
  const same = JSON.stringify(plainText) === JSON.stringify(draftedText);
  const result =
    `${after.toFixed(1)} tokens/s with drafts and ${before.toFixed(1)} without: ` +
    `${(after / before).toFixed(2)}×. ${same ? "The text is the same." : "The texts differ."}`;
  pair.after(element("p", "result", result));
  $("chat").scrollTop = $("chat").scrollHeight;
}

async function ask(action, text) {
  if (running || !text.trim()) return;
  $("message").value = "";
  $("chat").append(element("div", "user", text));
  $("chat").scrollTop = $("chat").scrollHeight;
  setRunning(new AbortController());
  try {
    await action({ role: "user", content: text });
  } finally {
    setRunning(null);
  }
}

function setRunning(controller) {
  running = controller;
  $("send").disabled = $("compare").disabled = Boolean(running);
  $("stop").hidden = !running;
}

// The server's state

function row(title, note, ...more) {
  return element("li", "", title, element("div", "note", note), ...more);
}

function requestRow(request) {
  const { model, state, prompt_processed: read, prompt_tokens: total } = request;
  if (state === "waiting") return row(model, "waiting");
  if (state === "prefill") return row(model, `reading ${read} of ${total} tokens`, bar(read, total));
  const speed = request.generated_tokens > 1 ? ` at ${request.tokens_per_second.toFixed(1)}/s` : "";
  const accepted = percent(request.accepted_tokens, request.draft_tokens);
  return row(model, `${request.generated_tokens} tokens${speed}, ${accepted} accepted, depth ${request.depth}`);
}

function showStatus({ models, requests, memory }) {
  const names = models.flatMap((model) => model.names);
  if (names.join("\n") !== [...$("model").options].map((option) => option.value).join("\n")) {
    $("model").replaceChildren(...names.map((name) => new Option(name, name)));
  }
  const none = [element("li", "note", "None is running or waiting.")];
  $("requests").replaceChildren(...(requests.length ? requests.map(requestRow) : none));
  $("models").replaceChildren(
    ...models.map(({ names, state, weights_bytes: weights }) =>
      row(names.join(", "), state === "loaded" ? `loaded, ${size(weights)}` : state),
    ),
  );
  const parts = `weights ${size(memory.weights)}, prefix cache ${size(memory.prefix_cache)}`;
  const used = `${size(memory.active)} of ${size(memory.limit)}`;
  $("memory").replaceChildren(row(used, parts, bar(memory.active, memory.limit)));
}

async function refresh() {
  try {
    showStatus(await (await call("status")).json());
    $("offline").hidden = true;
  } catch (error) {
    const locked = !$("login").hidden;
    $("offline").textContent = locked ? "That is not the key." : `No answer from the server: ${error.message}`;
    $("offline").hidden = locked && !key;
  }
}

// Each refusal is logged, so a page without the key waits for one rather than asking again.
async function poll() {
  if (!document.hidden && $("login").hidden) await refresh();
  setTimeout(poll, POLL_MS);
}

$("login").onsubmit = (event) => {
  event.preventDefault();
  key = $("key").value.trim();
  sessionStorage.setItem("key", key);
  refresh();
};
$("ask").onsubmit = (event) => {
  event.preventDefault();
  ask(send, $("message").value);
};
$("message").onkeydown = (event) => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  $("ask").requestSubmit();
};
$("compare").onclick = () => {
  const last = messages.findLast((message) => message.role === "user");
  ask(compare, $("message").value.trim() ? $("message").value : (last?.content ?? EXAMPLE));
};
$("stop").onclick = () => running?.abort();
$("reset").onclick = () => {
  running?.abort();
  messages = [];
  $("chat").replaceChildren($("chat").firstElementChild);
};
poll();
