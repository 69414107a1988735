// Records speech, and has the server transcribe it.

import { send } from "../server/client.js";
import { TRANSCRIBE } from "../server/status.js";
import { messageOf } from "../ui/format.js";
import { iconButton } from "../ui/icons.js";
import { notify, notifyError } from "../ui/notices.js";

/**
 * One press starts a recording, and the next ends it.
 * @param {(text: string) => void} take
 */
export function microphoneButton(take) {
  /** @type {MediaRecorder | undefined} */
  let recorder;
  const button = iconButton("microphone", "Dictate", async () => {
    if (button.ariaBusy) return;
    if (recorder) return recorder.stop();
    try {
      button.ariaBusy = "true";
      recorder = await openMicrophone();
      button.ariaBusy = null;
      button.ariaPressed = "true";
      const file = await recording(recorder);
      button.ariaPressed = "false";
      button.ariaBusy = "true";
      const { text } = await (await send({ method: "POST", path: TRANSCRIBE, form: { file } })).json();
      if (text.trim()) take(text.trim());
      else notify("No speech was heard");
    } catch (error) {
      notifyError(error);
    } finally {
      recorder = undefined;
      button.ariaBusy = null;
    }
  });
  button.ariaPressed = "false";
  button.classList.add("microphone");
  return button;
}

async function openMicrophone() {
  if (!isSecureContext) {
    throw new Error("Browsers offer the microphone only on localhost or HTTPS. Start the server with --ssl-certfile.");
  }
  const stream = await navigator.mediaDevices.getUserMedia({ audio: true }).catch((error) => {
    throw new Error(`The microphone did not open (${messageOf(error)}). Allow it in the browser's site settings.`);
  });
  return new MediaRecorder(stream);
}

/**
 * Starts the recorder, and resolves when it is stopped.
 * @param {MediaRecorder} recorder
 * @returns {Promise<Blob>}
 */
function recording(recorder) {
  recorder.start();
  return new Promise((resolve) => {
    recorder.ondataavailable = ({ data }) => {
      for (const track of recorder.stream.getTracks()) track.stop();
      resolve(data);
    };
  });
}
