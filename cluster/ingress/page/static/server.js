// Requests to the server. The browser adds the API key, if it has asked for one.

const TIMEOUT_MS = 10_000;

/** An error that the server sent, as opposed to a failure to reach it. */
export class ServerError extends Error {
  constructor(message, status, field) {
    super(message);
    this.status = status;
    this.field = field;
  }
}

async function request(path, options) {
  const url = new URL(path, location.href);
  url.username = url.password = ""; // fetch rejects an address that has them
  const response = await fetch(url, { cache: "no-store", ...options });
  if (response.ok) return response;
  const body = await response.json().catch(() => null); // a proxy's errors are not JSON
  const { message = `HTTP status ${response.status}`, param } = body?.error ?? {};
  throw new ServerError(message, response.status, param);
}

const get = (path) => request(path, { signal: AbortSignal.timeout(TIMEOUT_MS) });

export const getText = async (path) => (await get(path)).text();
export const getJson = async (path) => (await get(path)).json();

/** Yields the chunks of a streamed chat completion. */
export async function* streamChat(body, signal) {
  const response = await request("v1/chat/completions", {
    method: "POST",
    headers: { "Content-Type": "application/json" },
    body: JSON.stringify({ ...body, stream: true, stream_options: { include_usage: true } }),
    signal,
  });
  let isDone = false;
  for await (const line of lines(response.body)) {
    if (!line.startsWith("data:")) continue;
    const data = line.slice("data:".length).trim();
    isDone = data === "[DONE]";
    if (isDone) continue;
    const chunk = JSON.parse(data);
    if (chunk.error) throw new ServerError(chunk.error.message);
    yield chunk;
  }
  if (!isDone) throw new Error("the stream ended early");
}

async function* lines(stream) {
  const reader = stream.pipeThrough(new TextDecoderStream()).getReader();
  let rest = "";
  for (let read = await reader.read(); !read.done; read = await reader.read()) {
    const parts = (rest + read.value).split("\n");
    rest = parts.pop();
    yield* parts;
  }
}
