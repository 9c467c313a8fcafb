// Each call must have one card, whatever it waits for. It prints what each client has on screen.
import { agUiScreen, aiScreen, approve, openAgUi, openAi, run, server } from "./clients.mjs";

const staffApprove = () => fetch(`${server}/staff`, { method: "POST" });

function agUi(id) {
  const agent = openAgUi("ann", `ag-ui ${id}`);
  let open = [];
  const go = async (answer) => {
    const end = await run(agent, { resume: open.map(({ id }) => ({ interruptId: id, ...answer })) });
    if (end.error) throw new Error(end.error);
    open = end.interrupts ?? [];
  };
  return {
    say: (content) => (agent.addMessage({ id: content, role: "user", content }), go({ status: "cancelled" })),
    approve: () => go({ status: "resolved", payload: { approved: true } }),
    poll: go,
    screen: () => agUiScreen(agent),
  };
}

function ai(id) {
  const chat = openAi("ann", `ai ${id}`);
  return {
    say: (text) => chat.sendMessage({ text }),
    approve: () => approve(chat),
    poll: () => chat.sendMessage(),
    screen: () => (chat.error ? [chat.error.message] : aiScreen(chat)),
  };
}

const stories = {
  two: (chat) => [chat.approve],
  behind: (chat) => [chat.approve],
  staff: (chat) => [chat.poll, chat.poll, staffApprove, chat.poll, chat.poll],
  changed: (chat) => [() => chat.say("never mind")],
};
const screens = {};
for (const [name, open] of Object.entries({ "ag-ui": agUi, ai })) {
  for (const [story, steps] of Object.entries(stories)) {
    const chat = open(story);
    await chat.say(story);
    for (const step of steps(chat)) await step();
    (screens[name] ??= {})[story] = chat.screen();
  }
}
console.log(JSON.stringify(screens));
