// Calls to the server. Every failure has a message for the user, and a `code` if the server gave one.
import { find } from "./dom.js";

const SILENCE_MS = 35_000; // a stream that has begun gets a comment every 10 s
const POLL_MS = 10_000;

export const key = () => find("#key input").value.trim();
export const failure = (message, code) => Object.assign(new Error(message), { code });

async function call(path, options) {
  const headers = { ...options.headers, ...(key() && { authorization: `Bearer ${key()}` }) };
  const response = await fetch(path, { ...options, headers }).catch(() => {
    throw failure("The server does not answer.");
  });
  if (response.ok) return response;
  if (response.status === 401) {
    find("#key").hidden = false;
    throw failure(key() ? "The server does not accept this API key." : "Enter the server's API key above.");
  }
  const body = await response.json().catch(() => null);
  throw body?.error?.message ? refusal(body.error) : failure(`The server answered with the status ${response.status}.`);
}

// The page has no use for the name of the field that held a text or a file.
function refusal({ message, code }) {
  const plain = message.replace(/^(image|messages|input|prompt|file): /, "");
  return failure(plain === message ? message : plain[0].toUpperCase() + plain.slice(1), code);
}

export async function get(path) {
  const response = await call(path, { signal: AbortSignal.timeout(POLL_MS) });
  return response.json().catch(() => Promise.reject(failure("The server does not answer.")));
}

// Posts JSON or a form, and yields the data of each server-sent event. It throws unless `isLast` holds for one of them.
export async function* events(path, body, signal, isLast) {
  const silence = new AbortController(), json = { body: JSON.stringify(body), headers: { "content-type": "application/json" } };
  let response, timer, isWhole = false, rest = "";
  // The first byte may take minutes, so until then it is enough that the server is alive.
  const wait = () => {
    clearTimeout(timer);
    timer = setTimeout(() => (response ? silence.abort() : get("health/live").then(wait, () => silence.abort())), SILENCE_MS);
  };
  try {
    wait();
    const options = { method: "POST", signal: AbortSignal.any([signal, silence.signal]) };
    response = await call(path, { ...options, ...(body instanceof FormData ? { body } : json) });
    const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
    const read = () => reader.read().catch(() => Promise.reject(failure("The connection to the server was lost.")));
    wait();
    for (let piece; !(piece = await read()).done; wait()) {
      const lines = (rest + piece.value).split("\n");
      rest = lines.pop();
      for (const line of lines.filter((one) => one.startsWith("data: {"))) {
        const data = JSON.parse(line.slice("data: ".length));
        if (data.error) throw refusal(data.error);
        isWhole ||= isLast(data);
        yield data;
      }
    }
    if (!isWhole) throw failure("The server ended its answer early.");
  } catch (error) {
    throw silence.signal.aborted ? failure("The server has gone silent.") : error;
  } finally {
    clearTimeout(timer);
  }
}
