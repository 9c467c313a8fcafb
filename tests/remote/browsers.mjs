// Both real clients hold a conversation with the example's server. It prints what each has on screen.
import { HttpAgent } from "@ag-ui/client";
import { AbstractChat, DefaultChatTransport, lastAssistantMessageIsCompleteWithApprovalResponses } from "ai";

const server = process.argv[2];

async function agUi() {
  const open = (user, initialMessages) =>
    new HttpAgent({ url: `${server}/ag-ui`, threadId: "ag-ui", headers: { "x-user": user }, initialMessages });
  const seen = { sawStale: false };
  const run = async (agent, input) => {
    const end = {};
    await agent.runAgent(input, {
      onTextMessageContentEvent: ({ event }) => void (seen.sawStale ||= event.delta.includes("STALE")),
      onRunFinishedEvent: ({ event }) => void (end.interrupts = event.outcome?.interrupts),
      onRunErrorEvent: ({ event }) => void (end.error = event.message),
    });
    return end;
  };
  const screen = (agent) =>
    agent.messages.flatMap((m) => [...(m.content ? [m.content] : []), ...(m.toolCalls ?? []).map((c) => c.function.name)]);

  const ann = open("ann");
  ann.addMessage({ id: "m1", role: "user", content: "Refund my order." });
  const [asked] = (await run(ann)).interrupts;
  const resume = [{ interruptId: asked.id, status: "resolved", payload: { approved: true } }];
  seen.deciding = (await run(open("bob", structuredClone(ann.messages)), { resume })).error;
  const bob = open("bob");
  bob.addMessage({ id: "m1", role: "user", content: "What did I say?" });
  await run(bob);
  await run(ann, { resume });
  ann.addMessage({ id: "m2", role: "user", content: "Thanks." });
  await run(ann);
  return { ...seen, ann: screen(ann), bob: screen(bob) };
}

class Chat extends AbstractChat {}

async function ai() {
  const seen = { sawStale: false };
  const open = (user, messages = []) => {
    const state = {
      status: "ready",
      messages,
      pushMessage: (message) => void (state.messages = [...state.messages, message]),
      popMessage: () => void (state.messages = state.messages.slice(0, -1)),
      replaceMessage: (at, message) => {
        seen.sawStale ||= JSON.stringify(message).includes("STALE");
        state.messages = state.messages.with(at, structuredClone(message));
      },
      snapshot: structuredClone,
    };
    const transport = new DefaultChatTransport({ api: `${server}/ai`, headers: { "x-user": user } });
    const chat = new Chat({
      id: "ai",
      state,
      transport,
      sendAutomaticallyWhen: lastAssistantMessageIsCompleteWithApprovalResponses,
      onFinish: () => chat.finished?.(),
    });
    return chat;
  };
  const approve = (chat) =>
    new Promise((resolve) => {
      chat.finished = resolve;
      const asked = chat.lastMessage.parts.find((part) => part.state === "approval-requested");
      chat.addToolApprovalResponse({ id: asked.approval.id, approved: true });
    });
  const screen = (chat) =>
    chat.messages
      .flatMap((message) => message.parts)
      .flatMap((part) => (part.type.startsWith("tool-") ? [part.type.slice(5), part.output] : part.text ? [part.text] : []));

  const ann = open("ann");
  await ann.sendMessage({ text: "Refund my order." });
  const thief = open("bob", structuredClone(ann.messages));
  await approve(thief);
  seen.deciding = thief.error?.message;
  const bob = open("bob");
  await bob.sendMessage({ text: "What did I say?" });
  await approve(ann);
  await ann.sendMessage({ text: "Thanks." });
  return { ...seen, ann: screen(ann), bob: screen(bob) };
}

const [first, second] = await Promise.all([agUi(), ai()]);
console.log(JSON.stringify({ "ag-ui": first, ai: second }));
