// A request as a command for the shells of Linux and macOS.
import { key } from "./api.js";

const LONGEST_ARGUMENT = 20_000;
const quote = (text) => `'${text.replaceAll("'", "'\\''")}'`;

// `files` maps a data URL in the body to the file that the command is to read in its place.
// Returns the command's text, and the files that it reads.
export function curl(path, body, { files = new Map(), output } = {}) {
  const lines = [`curl --fail-with-body ${quote(new URL(path, location.href).href)}`], reads = [];
  if (key()) lines.push('-H "Authorization: Bearer $BATON_API_KEY"');
  if (body instanceof FormData) {
    for (const [name, value] of body) {
      if (value instanceof File) reads.push(value);
      // curl has a syntax of its own for a file's name, so the shell opens the file.
      lines.push(value instanceof File ? `-F ${name}=@- < ${quote(value.name)}` : `--form-string ${quote(`${name}=${value}`)}`);
    }
  } else {
    let text = quote(JSON.stringify(body));
    for (const [url, file] of [...files].filter(([url]) => text.includes(`"${url}"`))) {
      reads.push(file);
      const start = quote(url.split(",", 1)[0]).slice(1, -1);
      text = text.replaceAll(`"${url}"`, () => `"${start},'"$(base64 < ${quote(file.name)} | tr -d '\\n')"'"`);
    }
    // A picture would not fit in a program's arguments, but printf is the shell's own.
    const isPiped = reads.length || text.length > LONGEST_ARGUMENT;
    if (isPiped) lines[0] = `printf %s ${text} |\n${lines[0]}`;
    lines.push("-H 'Content-Type: application/json'", `-d ${isPiped ? "@-" : text}`);
  }
  return { text: [...lines, ...(output ? [`-o ${quote(output)}`] : [])].join(" \\\n  "), reads };
}
