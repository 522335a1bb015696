// Reads the images that a user adds to a message.

import { bytes } from "../format.js";

export const IMAGE_TYPES = ["image/jpeg", "image/png", "image/webp", "image/gif", "image/bmp"];
const MOST_BYTES = 50e6; // this only spares the browser; the server has limits of its own

/** Gives its `name` and a data `url`, or throws an error that says what is wrong with the file. */
export async function readImage(file) {
  if (!IMAGE_TYPES.includes(file.type)) throw new Error(`${file.name} is not a JPEG, PNG, WebP, GIF or BMP image.`);
  if (file.size > MOST_BYTES)
    throw new Error(`${file.name} has ${bytes(file.size)}; the limit is ${bytes(MOST_BYTES)}.`);
  try {
    (await createImageBitmap(file)).close();
    return { name: file.name, url: await dataUrl(file) };
  } catch {
    throw new Error(`${file.name} cannot be read as an image.`);
  }
}

function dataUrl(file) {
  return new Promise((resolve, reject) => {
    const reader = new FileReader();
    reader.onload = () => resolve(reader.result);
    reader.onerror = reject;
    reader.readAsDataURL(file);
  });
}
