// The two real clients, with no screen.
import { HttpAgent } from "@ag-ui/client";
import { AbstractChat, DefaultChatTransport, lastAssistantMessageIsCompleteWithApprovalResponses } from "ai";

export const server = process.argv[2];

export const openAgUi = (user, threadId, initialMessages) =>
  new HttpAgent({ url: `${server}/ag-ui`, threadId, headers: { "x-user": user }, initialMessages });

export async function run(agent, input, onText = () => {}) {
  const end = {};
  await agent.runAgent(input, {
    onTextMessageContentEvent: ({ event }) => void onText(event.delta),
    onRunFinishedEvent: ({ event }) => void (end.interrupts = event.outcome?.interrupts),
    onRunErrorEvent: ({ event }) => void (end.error = event.message),
  });
  return end;
}

export const agUiScreen = (agent) =>
  agent.messages.flatMap((m) => [...(m.content ? [m.content] : []), ...(m.toolCalls ?? []).map((c) => c.function.name)]);

class Chat extends AbstractChat {}

export function openAi(user, id, messages = [], onText = () => {}) {
  const state = {
    status: "ready",
    messages,
    pushMessage: (message) => void (state.messages = [...state.messages, message]),
    popMessage: () => void (state.messages = state.messages.slice(0, -1)),
    replaceMessage: (at, message) => {
      onText(JSON.stringify(message));
      state.messages = state.messages.with(at, structuredClone(message));
    },
    snapshot: structuredClone,
  };
  const chat = new Chat({
    id,
    state,
    transport: new DefaultChatTransport({ api: `${server}/ai`, headers: { "x-user": user } }),
    sendAutomaticallyWhen: lastAssistantMessageIsCompleteWithApprovalResponses,
    onFinish: () => chat.finished?.(),
  });
  return chat;
}

export const approve = (chat) =>
  new Promise((resolve) => {
    chat.finished = resolve;
    for (const part of chat.lastMessage.parts.filter((each) => each.state === "approval-requested")) {
      chat.addToolApprovalResponse({ id: part.approval.id, approved: true });
    }
  });

export const aiScreen = (chat) =>
  chat.messages
    .flatMap((message) => message.parts)
    .flatMap((part) =>
      part.type.startsWith("tool-") ? [part.type.slice(5), part.output ?? part.state] : part.text ? [part.text] : [],
    );
