// Both real clients hold a conversation with the example's server. It prints what each has on screen.
import { agUiScreen, aiScreen, approve, openAgUi, openAi, run } from "./clients.mjs";

const watching = (seen) => (text) => (seen.sawStale ||= text.includes("STALE"));

async function agUi() {
  const seen = { sawStale: false };
  const ann = openAgUi("ann", "ag-ui");
  ann.addMessage({ id: "m1", role: "user", content: "Refund my order." });
  const [asked] = (await run(ann, {}, watching(seen))).interrupts;
  const resume = [{ interruptId: asked.id, status: "resolved", payload: { approved: true } }];
  seen.deciding = (await run(openAgUi("bob", "ag-ui", structuredClone(ann.messages)), { resume })).error;
  const bob = openAgUi("bob", "ag-ui");
  bob.addMessage({ id: "m1", role: "user", content: "What did I say?" });
  await run(bob);
  await run(ann, { resume });
  ann.addMessage({ id: "m2", role: "user", content: "Thanks." });
  await run(ann);
  return { ...seen, ann: agUiScreen(ann), bob: agUiScreen(bob) };
}

async function ai() {
  const seen = { sawStale: false };
  const ann = openAi("ann", "ai", [], watching(seen));
  await ann.sendMessage({ text: "Refund my order." });
  const thief = openAi("bob", "ai", structuredClone(ann.messages));
  await approve(thief);
  seen.deciding = thief.error?.message;
  const bob = openAi("bob", "ai");
  await bob.sendMessage({ text: "What did I say?" });
  await approve(ann);
  await ann.sendMessage({ text: "Thanks." });
  return { ...seen, ann: aiScreen(ann), bob: aiScreen(bob) };
}

const [first, second] = await Promise.all([agUi(), ai()]);
console.log(JSON.stringify({ "ag-ui": first, ai: second }));
