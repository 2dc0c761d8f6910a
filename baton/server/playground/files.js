// The files that the user brings or saves. No two have one name, so that a command cannot read the wrong one.
import { element } from "./dom.js";

const READ_BY_THE_SERVER_ALONE = /\.(heic|heif|tiff?|avif)$/i;
const owners = new Map();

// `name`, or if another owner has that, the same with a number.
export function freeName(name, owner = {}) {
  let free = name;
  for (let number = 2; (owners.get(free) ?? owner) !== owner; number++) free = name.replace(/(\.[^.]*)?$/, `-${number}$1`);
  owners.set(free, owner);
  return free;
}

export function withFreeName(file) {
  const name = freeName(file.name, [file.name, file.size, file.lastModified].join());
  return name === file.name ? file : new File([file], name, { type: file.type });
}

export const isVideo = (file) => file.type.startsWith("video/");

export async function checkPicture(file) {
  if (READ_BY_THE_SERVER_ALONE.test(file.name)) return;
  const bitmap = await createImageBitmap(file).catch(() => null);
  if (!bitmap) throw new Error(`${file.name} is not a picture. Choose a PNG, JPEG, WebP, GIF, HEIC or the like.`);
  bitmap.close();
}

// A picture or a video, or its name if the browser cannot show it.
export function preview(file) {
  const shown = element(isVideo(file) ? "video" : "img", { src: URL.createObjectURL(file), alt: file.name, controls: true });
  shown.onerror = () => shown.replaceWith(element("span", { className: "unshown" }, file.name));
  return shown;
}

// Calls `take` with the files that are chosen in a form, dropped on it, or pasted while it is shown.
export function onFiles(form, take) {
  const input = form.querySelector("[type=file]");
  input.addEventListener("change", () => {
    const files = [...input.files];
    input.value = ""; // or the same file could not be chosen again
    if (files.length) take(files);
  });
  for (const [name, source] of [["drop", "dataTransfer"], ["paste", "clipboardData"]]) {
    document.addEventListener(name, (event) => {
      if (form.hidden || !event[source].files.length) return;
      event.preventDefault();
      take([...event[source].files]);
    });
  }
}

// The browser would leave the page to show a file that is dropped on it.
for (const name of ["dragover", "drop"]) {
  document.addEventListener(name, (event) => event.dataTransfer.types.includes("Files") && event.preventDefault());
}
