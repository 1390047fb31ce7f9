// Runs model.gguf with wllama. Text reaches the page only as text nodes, so it is never read as HTML.

const settings = JSON.parse(document.querySelector("#settings").textContent);
const [form, button, progress, status, answer] = ["form", "button", "progress", "#status", "#answer"].map((selector) =>
  document.querySelector(selector),
);
const boxes = [...form.querySelectorAll("textarea")];

function say(text, isError = false) {
  status.textContent = text;
  status.className = isError ? "error" : "note";
}

function element(tag, className, ...children) {
  const node = Object.assign(document.createElement(tag), { className });
  node.append(...children);
  return node;
}

function canRun() {
  const moduleWith64BitMemory = new Uint8Array([0, 97, 115, 109, 1, 0, 0, 0, 5, 3, 1, 4, 1]);
  return Boolean(globalThis.WebAssembly?.Suspending) && WebAssembly.validate(moduleWith64BitMemory);
}

async function fetchFile(name) {
  const response = await fetch(name, { cache: "no-cache" }); // so that a new export replaces the cached one
  if (!response.ok) throw new Error(`${name} is missing (${response.status})`);
  return response;
}

async function downloadModel() {
  const megabytes = (bytes) => Math.ceil(bytes / 1e6);
  const counter = new TransformStream({
    transform(chunk, controller) {
      progress.value += chunk.length;
      say(`Downloading the model: ${megabytes(progress.value)} of ${megabytes(settings.bytes)} MB`);
      controller.enqueue(chunk);
    },
  });
  say("Downloading the model");
  const blob = await new Response((await fetchFile("model.gguf")).body.pipeThrough(counter)).blob();
  if (blob.size !== settings.bytes) throw new Error("model.gguf is not the file that this page was exported with");
  return blob;
}

async function loadModel() {
  const { Wllama, LoggerWithoutDebug } = await import("./wllama/index.min.js");
  const blob = await downloadModel();
  say("Starting the model");
  const paths = { default: new URL("wllama/wllama.wasm", import.meta.url).href };
  const model = new Wllama(paths, { logger: LoggerWithoutDebug, suppressNativeLog: true });
  model.setCompat(null); // otherwise it would fetch a second build from another host
  await model.loadModel([blob], { jinja: true, n_gpu_layers: 0, n_parallel: 1, n_ctx: settings.context });
  return model;
}

// Puts each value in its slot, and leaves out the line of a blank one, as in training.
function messagesFor(values) {
  const fill = (line) => {
    const index = settings.slots.findIndex((slot) => line.includes(slot));
    if (index < 0) return [line];
    return values[index] ? [line.replace(settings.slots[index], () => values[index])] : [];
  };
  return settings.messages
    .map(({ role, content }) => ({ role, content: content.split("\n").flatMap(fill).join("\n").trim() }))
    .filter(({ content }) => content);
}

// Numbers stay as they were written, since JavaScript would round a long one such as an order number.
function parse(text) {
  try {
    return JSON.parse(text, (key, value, { source }) => (typeof value === "number" ? JSON.rawJSON(source) : value));
  } catch {
    return text;
  }
}

function showValue(value) {
  if (value === null || value.length === 0) return element("span", "note", "none");
  if (Array.isArray(value)) return element("div", "", ...value.map((item) => element("div", "", showValue(item))));
  if (JSON.isRawJSON(value)) return value.rawJSON;
  if (typeof value !== "object") return String(value);
  const row = ([key, item]) => element("tr", "", element("th", "", key), element("td", "", showValue(item)));
  return element("table", "", ...Object.entries(value).map(row));
}

function showMessage({ content, tool_calls: calls }) {
  const label = (text) => element("span", "label", text);
  const text = (content ?? "").trim();
  if (calls?.length) return calls.flatMap(({ function: call }) => [label(call.name), showValue(parse(call.arguments))]);
  if (settings.kind === "labels") return [label(text)];
  if (settings.kind === "json") return [showValue(parse(text))];
  if (settings.kind !== "tags") return [text];
  const tags = settings.tagSeparator ? text.split(settings.tagSeparator) : [parse(text)].flat();
  return text === settings.noTags || !tags.length ? [element("span", "note", "no tags")] : tags.map(label);
}

// Shows the answer, and returns why the model stopped.
async function ask(model, request) {
  if (settings.kind !== "text" || request.tools) {
    const [choice] = (await model.createChatCompletion(request)).choices;
    answer.append(...showMessage(choice.message));
    return choice.finish_reason;
  }
  let reason;
  for await (const chunk of await model.createChatCompletion({ ...request, stream: true })) {
    answer.append(chunk.choices[0]?.delta.content ?? "");
    reason = chunk.choices[0]?.finish_reason ?? reason;
  }
  return reason;
}

async function submit(model, request) {
  const messages = messagesFor(boxes.map((box) => box.value.trim()));
  answer.replaceChildren();
  if (messages.at(-1)?.role !== "user") return say("Write something first.", true);
  button.disabled = true;
  say("Working");
  try {
    const reason = await ask(model, { ...request, messages });
    say(reason === "length" ? "The answer reached its limit, and is cut off." : "");
  } catch (error) {
    const isTooLong = error.message.includes("context size");
    say(isTooLong ? "The text is too long for this model." : `The model could not answer: ${error.message}`, true);
  }
  button.disabled = false;
}

async function start() {
  if (!canRun()) throw new Error("This browser cannot run it. Try a current Chrome, on a computer or on Android.");
  const request = parse(await (await fetchFile("model.request.json")).text());
  const model = await loadModel();
  form.addEventListener("submit", (event) => {
    event.preventDefault();
    submit(model, request);
  });
  button.disabled = false;
  say("");
}

start()
  .catch((error) => say(`The model did not start. ${error.message}`, true))
  .finally(() => progress.remove());
