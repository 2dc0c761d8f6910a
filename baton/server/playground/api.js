import { find } from "./dom.js";

const key = () => find("#key input").value;
const quote = (text) => `'${text.replaceAll("'", "'\\''")}'`;

export async function call(path, options = {}) {
  const headers = { ...options.headers, ...(key() && { authorization: `Bearer ${key()}` }) };
  const response = await fetch(path, { ...options, headers });
  if (response.status === 401) find("#key").hidden = false;
  if (response.ok) return response;
  throw new Error((await response.json().catch(() => null))?.error?.message ?? `Status ${response.status}`);
}

// Posts JSON or a form, and yields the data of each server-sent event.
export async function* events(path, body, signal) {
  const json = { body: JSON.stringify(body), headers: { "content-type": "application/json" } };
  const response = await call(path, { method: "POST", signal, ...(body instanceof FormData ? { body } : json) });
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let rest = "";
  for (let piece; !(piece = await reader.read()).done; ) {
    const lines = (rest + piece.value).split("\n");
    rest = lines.pop();
    for (const line of lines.filter((one) => one.startsWith("data: {"))) {
      const data = JSON.parse(line.slice("data: ".length));
      if (data.error) throw new Error(data.error.message);
      yield data;
    }
  }
}

// `fileNames` maps a data URL in the body to the file that the command is to read in its place.
export function curl(path, body, { fileNames = new Map(), output } = {}) {
  const lines = [`curl ${new URL(path, location.href)}`];
  if (key()) lines.push('-H "Authorization: Bearer $BATON_API_KEY"');
  if (body instanceof FormData) {
    for (const [name, value] of body) {
      lines.push(value instanceof File ? `-F ${quote(`${name}=@${value.name}`)}` : `--form-string ${quote(`${name}=${value}`)}`);
    }
  } else {
    let text = quote(JSON.stringify(body));
    for (const [url, name] of fileNames) {
      text = text.replaceAll(url, () => `${url.split(",", 1)[0]},'"$(base64 -w0 ${quote(`./${name}`)})"'`);
    }
    // A file would not fit in a program's arguments, but printf is the shell's own.
    if (fileNames.size) lines[0] = `printf %s ${text} |\n${lines[0]}`;
    lines.push("-H 'Content-Type: application/json'", `-d ${fileNames.size ? "@-" : text}`);
  }
  return [...lines, ...(output ? [`-o ${output}`] : [])].join(" \\\n  ");
}
