from dataclasses import replace

import pytest
from pydantic_ai import Agent, BinaryContent, ImageUrl, ModelHTTPError, ModelResponse, TextPart, ThinkingPart
from pydantic_ai.agent.spec import AgentSpec
from pydantic_ai.capabilities import ModelFallback, ResolveModelId
from pydantic_ai.messages import CompactionPart, NativeToolCallPart, NativeToolReturnPart
from pydantic_ai.models.fallback import FallbackModel
from pydantic_ai.models.function import FunctionModel

from outlast.bridge.healing import Repair, SelfHealing
from outlast.bridge.repairs import IMAGE_NOTICE
from outlast.local.wsgi import serving
from tests.bridge.providers import SIGNATURE, Anthropic, Bedrock
from tests.scripted import Script, call, run, stored_results

PNG = BinaryContent(b"\x89PNG\r\n\x1a\n", media_type="image/png")
PDF = BinaryContent(b"%PDF", media_type="application/pdf")
BAD_SIGNATURE = "messages.1.content.0: Invalid `signature` in `thinking` block"
THOUGHT = ThinkingPart("hm", signature="sig", provider_name="function")


def parts(messages):
    return [part for message in messages for part in message.parts]


def has_thinking(messages):
    return any(isinstance(part, ThinkingPart) for part in parts(messages))


def has_image(messages):
    return "image/png" in repr(messages)


class Picky(Script):
    """Refuses each request that `offends`."""

    def __init__(self, *replies, offends=has_thinking, says=BAD_SIGNATURE, status=400):
        super().__init__(*replies)
        self.offends, self.error, self.refused = offends, ModelHTTPError(status, "picky", {"message": says}), 0
        self.model = FunctionModel(self.respond, stream_function=self.stream)

    async def respond(self, messages, info):
        if self.offends(messages):
            self.refused += 1
            raise self.error
        return await super().respond(messages, info)

    async def stream(self, messages, info):
        yield (await self.respond(messages, info)).text


def healing(model, *others, repairs=(), result="found"):
    def look():
        return result

    return Agent(model, name="support", tools=[look], capabilities=[SelfHealing(repairs=repairs), *others])


def unavailable(messages, info):
    raise ModelHTTPError(404, "gone")


AGENTS = {
    "object": healing,
    "name": lambda model: healing("picky", ResolveModelId(lambda ctx, name: model)),
    "FallbackModel": lambda model: healing(FallbackModel(model, model)),
    "ModelFallback": lambda model: healing(model, ModelFallback(FunctionModel(unavailable))),
    "spec": lambda model: Agent.from_spec(
        {"name": "support", "capabilities": ["SelfHealing"]}, custom_capability_types=[SelfHealing], model=model
    ),
}


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("how", AGENTS)
def test_a_refusal_is_healed_once_for_the_whole_thread(deploy, how, stream):
    picky = Picky([THOUGHT, "one"], "two", "three")
    deployment = deploy(AGENTS[how](picky.model))

    done = [run(deployment, thread_id="t", stream=stream and turn > 0) for turn in range(3)]

    assert [each.output for each in done] == ["one", "two", "three"]
    assert picky.refused == (2 if how == "FallbackModel" else 1)


def test_a_spec_schema_can_name_it():
    assert "SelfHealing" in str(AgentSpec.model_json_schema_with_capabilities([SelfHealing]))


def test_a_repair_lost_with_its_worker_is_made_again_and_then_kept(deploy):
    def crash_once(messages):
        if picky.refused == 1:
            deployment.crash_next("model")
        return call("look")

    picky = Picky([THOUGHT, call("look")], crash_once, call("look"))
    deployment = deploy(healing(picky.model))

    done = run(deployment)

    assert (done.output, picky.refused, len(stored_results(deployment, done))) == ("done", 2, 3)
    assert "thinking" not in [p["part_kind"] for m in deployment.client.messages(done.run_id) for p in m["parts"]]


@pytest.mark.parametrize(
    ("status", "says"),
    [
        (413, "Request exceeds the maximum size"),
        (400, "messages.0.content.2.image.source.bytes: image exceeds 5 MB maximum: 7167852 bytes > 5242880 bytes"),
        (400, "At least one of the image dimensions exceed max allowed size: 8000 pixels"),
        (400, "Image exceeds max pixels allowed."),
        (400, "Request payload size exceeds the limit: 20971520 bytes."),
    ],
)
def test_an_oversized_request_loses_only_its_inline_images(deploy, status, says):
    link = ImageUrl("https://example.com/a.jpg")
    picky = Picky(call("look"), call("look"), offends=has_image, says=says, status=status)
    deployment = deploy(healing(picky.model, result=["caption", PNG, PDF, link]))

    assert (run(deployment).output, picky.refused) == ("done", 2)  # once for each new image
    kept = [[getattr(item, "media_type", item) for item in result.content] for result in picky.results]
    assert kept == [["caption", IMAGE_NOTICE, "application/pdf", "image/jpeg"]] * 2


def test_an_image_in_the_prompt_stays_removed_in_later_steps(deploy):
    picky = Picky(call("look"), offends=has_image, status=413, says="too large")
    image = {"kind": "binary", "media_type": "image/png", "data": PNG.base64}

    assert (run(deploy(healing(picky.model)), ["what is it?", image]).output, picky.refused) == ("done", 1)
    assert picky.requests[-1][0].parts[0].content == ["what is it?", IMAGE_NOTICE]


@pytest.mark.parametrize(
    "says",
    [
        "Item with id 'rs_1' not found. Items are not persisted when `store` is set to false.",
        "Invalid 'input[3].id': 'x'. Expected an ID that begins with 'msg'.",
        "Item 'rs_1' of type 'reasoning' was provided without its required following item.",
        "The encrypted content for item rs_1 could not be verified.",
        "Corrupted thought signature.",
        "Unable to submit request because Thought signature is not valid.",
    ],
)
def test_an_invalid_item_loses_all_that_is_bound_to_the_provider(deploy, says):
    bound = {"id": "bound", "provider_name": "function", "provider_details": {"thought_signature": "bound"}}
    reply = [
        CompactionPart("summary", provider_name="function"),
        THOUGHT,
        NativeToolCallPart("web_search", {}, "bound", provider_name="function"),
        NativeToolReturnPart("web_search", "hits", "bound", provider_name="function"),
        TextPart("looking", **bound),
        replace(call("look", id="call_1"), **bound),
    ]
    response = ModelResponse(reply, provider_response_id="bound", provider_details={"conversation_id": "bound"})
    picky = Picky(response, offends=lambda messages: "bound" in repr(messages), says=says)

    assert (run(deploy(healing(picky.model))).output, picky.refused) == ("done", 1)
    [sent] = [message for message in picky.requests[-1] if isinstance(message, ModelResponse)]
    assert [part.part_kind for part in sent.parts] == ["compaction", "text", "tool-call"]
    assert [result.tool_call_id for result in picky.results] == ["call_1"]


@pytest.mark.parametrize(
    "says",
    [
        "`thinking` or `redacted_thinking` blocks in the latest assistant message cannot be modified.",
        "messages.1.content.0: Invalid `data` in `redacted_thinking` block",
        "messages.1.content.0.thinking: each thinking block must contain thinking",
        "messages.1.content.0.thinking.signature: Field required",
        "messages.1: The final block in an assistant message cannot be `thinking`.",
        "The block is bound to a different conversation",
    ],
)
def test_refused_thinking_is_removed(deploy, says):
    picky = Picky([THOUGHT, call("look")], says=says)

    assert (run(deploy(healing(picky.model))).output, picky.refused) == ("done", 1)


@pytest.mark.parametrize(
    ("first", "says", "refused"),
    [([THOUGHT], "no such tool", 2), ([], BAD_SIGNATURE, 1), ([THOUGHT], BAD_SIGNATURE, 3)],
    ids=["unrecognised", "nothing to repair", "refused again"],
)
def test_the_error_stands_and_the_history_is_kept(deploy, first, says, refused):
    picky = Picky([*first, call("look")], offends=lambda messages: len(messages) > 1, says=says)
    deployment = deploy(healing(picky.model))

    failed = run(deployment)

    assert (failed.failure.code, picky.refused) == ("model_error", refused)
    assert says in failed.failure.message
    assert len(deployment.client.messages(failed.run_id)[1]["parts"]) == len(first) + 1


def test_nothing_is_resent_once_text_was_streamed(deploy):
    class Late(Picky):
        async def stream(self, messages, info):
            yield "so far"
            await self.respond(messages, info)

    late = Late([THOUGHT, "one"])
    deployment = deploy(healing(late.model))
    run(deployment, thread_id="t")

    assert (run(deployment, thread_id="t", stream=True).failure.code, late.refused) == ("model_error", 1)


def test_an_apps_own_repair_is_made_and_only_once_a_request(deploy):
    def shorten(messages):
        [request] = messages
        return [replace(request, parts=[replace(part, content=part.content[:-1]) for part in request.parts])]

    picky = Picky(offends=lambda messages: len(messages[0].parts[0].content) > 2, says="too wordy")
    deployment = deploy(healing(picky.model, repairs=[Repair(lambda error: "wordy" in str(error), shorten)]))

    done = run(deployment, "abc")

    assert (done.output, deployment.client.messages(done.run_id)[0]["parts"][0]["content"]) == ("done", "ab")
    assert (run(deployment, "abcd").status, picky.refused) == ("failed", 3)


@pytest.mark.parametrize("provider", [Anthropic, Bedrock])
def test_a_providers_refusal_of_a_signature_is_healed(deploy, provider):
    server = provider(rounds=[[("look", {})]], error_text=BAD_SIGNATURE)

    def look():
        server.errors.append(400)

    with serving(server) as server.url:
        deployment = deploy(Agent(server.model(), name="support", tools=[look], capabilities=[SelfHealing()]))
        outputs = [run(deployment, thread_id="t").output for _ in range(2)]

    assert outputs == ["done", "done"]
    assert [SIGNATURE in str(body) for body in server.bodies] == [False, True, False, False]
