// Draws the panel: the last reply's figures, and the server's requests, models and memory.

import { connection } from "./connection.js";
import { $, bar, div, element, patch } from "./dom.js";

const percent = (part, whole) => (whole ? `${Math.round((100 * part) / whole)}%` : "–");
const size = (n) => (n >= 1e9 ? `${(n / 1e9).toFixed(1)} GB` : `${Math.round(n / 1e6)} MB`);
const row = (title, ...notes) => element("li", {}, [title, div("note", ...notes)]);

// The first token's time is the prompt's, so it has no speed of its own.
export function speedOf(tokens, perSecond) {
  return tokens > 1 ? `${tokens} tokens at ${perSecond.toFixed(1)}/s` : "1 token";
}

export function downloadNote({ repo, file, done_bytes: done, total_bytes: total }) {
  const amount = total ? `${size(done)} of ${size(total)}` : size(done);
  return div("", `Downloading ${file} from ${repo}: ${amount}`, total && bar(done, total));
}

export function drawFigures(timings = {}) {
  patch($("speed"), [timings.predicted_n > 1 ? timings.predicted_per_second.toFixed(1) : "–"]);
  patch($("acceptance"), [percent(timings.draft_n_accepted, timings.draft_n)]);
  patch($("depth"), [`${timings.draft_depth ?? "–"}`]);
}

export function drawStatus() {
  const { state, status, heard } = connection;
  if (!status) return;
  const { models, requests, downloads, memory } = status;
  const stale = state !== "online";
  $("stale").hidden = !stale;
  patch($("stale"), [`Out of date: the server last reported at ${heard.toLocaleTimeString()}.`]);
  const none = element("li", { class: "note" }, [stale ? "Not known." : "None is running or waiting."]);
  patch($("requests"), requests.length && !stale ? requests.map(requestRow) : [none]);
  patch($("models"), [...downloads.map((each) => row("", downloadNote(each))), ...models.map(modelRow)]);
  const parts = `weights ${size(memory.weights)}, prefix cache ${size(memory.prefix_cache)}`;
  const used = `${size(memory.active)} of ${size(memory.limit)}`;
  patch($("memory"), [row(used, parts, bar(memory.active, memory.limit))]);
}

function requestRow(request) {
  const { model, state, prompt_processed: read, prompt_tokens: total } = request;
  if (state === "waiting") return row(model, "waiting");
  if (state === "prefill") return row(model, `reading ${read} of ${total} tokens`, bar(read, total));
  const speed = speedOf(request.generated_tokens, request.tokens_per_second);
  const accepted = percent(request.accepted_tokens, request.draft_tokens);
  return row(model, `${speed}, ${accepted} accepted, depth ${request.depth}`);
}

function modelRow({ names, state, load_error: cause, weights_bytes: weights }) {
  const title = names.join(", ");
  if (state === "loaded") return row(title, `loaded, ${size(weights)}`);
  return row(title, state === "unloaded" && cause ? div("error", `did not load: ${cause}`) : state);
}
