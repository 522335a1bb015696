// Asks for the API key.

import { forgetKey, storedKey, storeKey } from "./api.js";
import { byId } from "./dom.js";

const HEADER_TEXT = /^[\x20-\x7e]+$/;

byId("forget-key").onclick = () => {
  forgetKey();
  location.reload(); // which also drops the chat and all else that the key has shown
};

/** Call it when the server has refused a request for its key. It resolves once there is another to try. */
export function askForKey() {
  const input = byId("key");
  const problem = byId("key-problem");
  problem.textContent = storedKey() ? "The server does not accept that key." : "";
  forgetKey();
  input.focus();
  input.select();
  return new Promise((resolve) => {
    byId("key-form").onsubmit = (event) => {
      event.preventDefault();
      const key = input.value.trim();
      if (!HEADER_TEXT.test(key)) {
        problem.textContent = "A key has only ASCII letters, digits and punctuation. Copy it again.";
        return;
      }
      problem.textContent = "";
      storeKey(key);
      resolve();
    };
  });
}

export function showKeyControls(isNeeded) {
  byId("key-form").hidden = !isNeeded;
  byId("forget-key").hidden = isNeeded || !storedKey();
  if (!isNeeded) byId("key").value = "";
}
