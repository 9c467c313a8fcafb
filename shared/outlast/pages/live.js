// Keeps a page up to date. Every page works without it.
const regions = () => [...document.querySelectorAll("[data-refresh]")];
const served = new Map(regions().map((region) => [region.id, region.innerHTML]));
let stream, streamed;

function isInUse(region) {
  const fields = [...region.querySelectorAll("textarea, input")];
  const holdsFocus = region.contains(document.activeElement) && document.activeElement.matches("button, textarea, input");
  return holdsFocus || region.querySelector("details[open]") || fields.some((field) => field.value !== field.defaultValue);
}

function follow({ run, events }) {
  if (run === streamed) return;
  stream?.close();
  streamed = run;
  const live = document.getElementById("live");
  if (live) live.textContent = "";
  if (!run) return;
  stream = new EventSource(events);
  stream.onmessage = (message) => {
    const item = JSON.parse(message.data);
    if (item.type === "delta") live.append(item.text);
    else if (item.type === "start" || item.type.startsWith("turn_")) live.textContent = "";
  };
}

function showLocalTimes() {
  for (const time of document.querySelectorAll("time[datetime]")) {
    time.textContent = new Date(time.dateTime).toLocaleString([], { dateStyle: "medium", timeStyle: "short" });
  }
}

function goOn(page) {
  showLocalTimes();
  follow(page.body.dataset);
  if (page.body.dataset.poll) setTimeout(refresh, 1000 * page.body.dataset.poll, page);
}

async function refresh(page) {
  const reply = document.hidden ? null : await fetch(location.href).catch(() => null);
  if (reply?.ok) page = new DOMParser().parseFromString(await reply.text(), "text/html");
  for (const region of reply?.ok ? regions() : []) {
    const next = page.getElementById(region.id);
    if (!next || next.innerHTML === served.get(region.id) || isInUse(region)) continue;
    served.set(region.id, next.innerHTML);
    region.replaceChildren(...next.childNodes);
  }
  goOn(page);
}

goOn(document);
