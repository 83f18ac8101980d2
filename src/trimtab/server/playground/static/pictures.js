// Pictures in a chat: reading a file as a data URL, and showing it.

import { el } from "./dom.js";

const SENT_AS_THEY_ARE = ["image/png", "image/jpeg", "image/webp", "image/gif"];
// The chat is sent again with every check, and browsers keep about 5 MB for a tab.
const MOST_BYTES = 1_000_000;
const LONGEST_SIDE = 2048;

function dataUrl(blob) {
  return new Promise((resolve, reject) => {
    const reader = new FileReader();
    reader.onload = () => resolve(reader.result);
    reader.onerror = () => reject(reader.error);
    reader.readAsDataURL(blob);
  });
}

async function asJpeg(bitmap) {
  const scale = Math.min(LONGEST_SIDE / Math.max(bitmap.width, bitmap.height), 1);
  const [width, height] = [bitmap.width, bitmap.height].map((side) => Math.max(Math.round(side * scale), 1));
  const canvas = new OffscreenCanvas(width, height);
  const context = canvas.getContext("2d");
  context.fillStyle = "white"; // A JPEG has no transparency.
  context.fillRect(0, 0, width, height);
  context.imageSmoothingQuality = "high";
  context.drawImage(bitmap, 0, 0, width, height);
  const jpeg = await canvas.convertToBlob({ type: "image/jpeg", quality: 0.9 });
  return { url: await dataUrl(jpeg), remark: `sent as a ${width} × ${height} JPEG` };
}

/** A picture has a `name` and a `url`, and a `remark` if that is not the file itself. Fails on any other file. */
export async function readPicture(file) {
  const bitmap = await createImageBitmap(file);
  const fits = SENT_AS_THEY_ARE.includes(file.type) && file.size <= MOST_BYTES;
  return { name: file.name, ...(fits ? { url: await dataUrl(file) } : await asJpeg(bitmap)) };
}

export function thumbnail({ name, url, remark }, onRemove) {
  return el(
    "figure",
    {},
    el("img", { src: url, alt: name, title: name, draggable: false }),
    el("button.icon", { "aria-label": `Remove ${name}`, onclick: onRemove }, "×"),
    remark && el("figcaption.quiet", {}, remark),
  );
}
