"""Programs with another list of features. Each needs a process of its own, since the list is read on import."""

import json
import random
import sys
from contextlib import closing

from outlast.features import PACKAGES
from outlast.loop import feature


def with_a_toy(url):
    PACKAGES.append("tests.features.greeting")
    from outlast import Harness
    from outlast.local.in_process import Deployment
    from tests.api.conftest import http_of
    from tests.mesh.team import ask, peers
    from tests.scripted import Script, call, run

    script, harness = Script(call("greet", name="Ada"), call("greet", name="Bo"), ask("far")), Harness()
    harness.add(script.agent(), greeting="Hello", **peers("far"))
    harness.add(Script().agent("helper"))
    harness.peer("far", "helper/x")
    with closing(Deployment(harness, url)) as deployment:
        deployment.client.send("helper/x", "hi")
        deployment.crash_next("tool")
        done, http = run(deployment), http_of(deployment)
        fork = deployment.client.wait(deployment.client.fork(done.run_id, input="again").run_id)
        paths = [f"/v1/runs/{each.run_id}/greetings" for each in (done, fork, *done.delegations)]
        return {
            "results": [part.content for part in script.results[:2]],
            "counts": [http.get(path).json()["count"] for path in paths],
            "without_a_key": http.get(paths[0], headers={"authorization": ""}).status_code,
        }


def in_any_order_that_is_allowed(url, seed):
    """All that many features together show a model and a caller."""
    in_order = feature._in_order
    if seed != "as deployed":
        feature._in_order = lambda found: in_order(random.Random(seed).sample(found, len(found)))
    from outlast.local.in_process import Deployment
    from tests.promises.caught import build, catch

    random.seed(0)
    harness, bot, delivered = build(is_down=True)
    with closing(Deployment(harness, url)) as deployment:
        catch(deployment)
        deployment.advance(120)
        runs = [(each.kind, each.purpose, each.status, each.stop, each.run_id) for each in deployment.client.runs()]
        stories = [[*about, *(event.type for event in deployment.client.events(id))] for *about, id in runs]
    shown = {json.dumps([info.instructions, [tool.name for tool in info.function_tools]]) for info in bot.infos}
    order = [each.name for each in feature.features()]
    return {"order": order, "runs": sorted(map(json.dumps, stories)), "shown": sorted(shown), "delivered": delivered}


if __name__ == "__main__":
    print(json.dumps(globals()[sys.argv[1]](*sys.argv[2:])))
