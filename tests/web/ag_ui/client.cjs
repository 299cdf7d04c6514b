// Drives the real AG-UI client. Each line of input is an order, and each line of output is news.
const { createInterface } = require("node:readline");
const { HttpAgent } = require("@ag-ui/client");

const tabs = new Map();
const warnings = [];
console.warn = console.error = (...words) => warnings.push(words.join(" "));
const tell = (news) => process.stdout.write(JSON.stringify(news) + "\n");

// A fetch whose connection is lost after that many frames.
const cutAfter = (count) => async (url, options) => {
  const response = await fetch(url, options);
  let [rest, left] = ["", count];
  const cut = new TransformStream({
    transform(text, output) {
      const frames = (rest + text).split("\n\n");
      rest = frames.pop();
      for (const frame of frames.slice(0, left)) output.enqueue(frame + "\n\n");
      if ((left -= frames.length) <= 0) output.terminate();
    },
  });
  const text = response.body.pipeThrough(new TextDecoderStream()).pipeThrough(cut);
  return new Response(text.pipeThrough(new TextEncoderStream()), response);
};

async function run({ id, tab, config, add, parameters, cut }) {
  if (!tabs.has(tab)) tabs.set(tab, new HttpAgent(config));
  const agent = tabs.get(tab);
  agent.fetch = cut ? cutAfter(cut) : fetch;
  agent.addMessages(add);
  try {
    await agent.runAgent(parameters, { onEvent: ({ event }) => void tell({ id, event }) });
  } catch (error) {
    warnings.push(String(error));
  }
  const { messages, pendingInterrupts: interrupts } = agent;
  tell({ id, messages, interrupts, warnings: warnings.splice(0) });
}

createInterface({ input: process.stdin })
  .on("line", (line) => {
    const order = JSON.parse(line);
    order.abort ? tabs.get(order.tab).abortRun() : run(order);
  })
  .on("close", () => process.exit());
