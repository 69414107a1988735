// Plays speech as it arrives, one message at a time.

import { bytesOf, send } from "../server/client.js";
import { SPEAK } from "../server/status.js";
import { notifyError } from "../ui/notices.js";

/** Of the server's `pcm`, which is mono and has 16 bits. */
const SAMPLE_RATE = 24_000;

class Speaker {
  /** The message that is being spoken. */
  speaking = "";
  onChange = () => {};
  /** @type {AudioContext | undefined} */
  #context;
  #abort = new AbortController();

  /**
   * Returns the function that plays the message's bytes, each piece after the last.
   * @param {string} id
   */
  start(id) {
    this.stop();
    const context = new AudioContext();
    this.#context = context;
    let end = 0;
    let playing = 0;
    /** @type {Uint8Array} */
    let oddByte = new Uint8Array();
    const tell = (/** @type {number} */ change) => {
      playing += change;
      this.speaking = playing > 0 ? id : "";
      this.onChange();
    };
    return (/** @type {Uint8Array} */ piece) => {
      const bytes = new Uint8Array([...oddByte, ...piece]);
      const samples = new Int16Array(bytes.buffer, 0, bytes.length >> 1);
      oddByte = bytes.slice(samples.byteLength);
      if (context !== this.#context || samples.length === 0) return;
      const buffer = new AudioBuffer({ length: samples.length, sampleRate: SAMPLE_RATE });
      buffer.getChannelData(0).set(Float32Array.from(samples, (sample) => sample / 2 ** 15));
      const source = new AudioBufferSourceNode(context, { buffer });
      source.connect(context.destination);
      source.onended = () => context === this.#context && tell(-1);
      end = Math.max(end, context.currentTime);
      source.start(end);
      end += buffer.duration;
      tell(1);
    };
  }

  /**
   * @param {string} id
   * @param {string} input
   */
  async read(id, input) {
    const play = this.start(id);
    const { signal } = this.#abort;
    try {
      const response = await send({ method: "POST", path: SPEAK, body: { input, response_format: "pcm" } }, signal);
      for await (const piece of bytesOf(response)) play(piece);
    } catch (error) {
      if (!signal.aborted) notifyError(error);
    }
  }

  stop() {
    this.#abort.abort();
    this.#abort = new AbortController();
    this.#context?.close();
    this.#context = undefined;
    this.speaking = "";
    this.onChange();
  }
}

export const speaker = new Speaker();
