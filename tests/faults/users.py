"""How a user of the simulated deployment makes a request."""


def post(world, path, body, then, **headers):
    """As a client does: try again until there is a real answer."""

    def attempt():
        status, reply = world.request(path, body, **headers)
        if 0 < status < 500:
            then(status, reply)
        else:
            backoff = world.outages.seconds_left("Postgres", "S3", "KMS") // 2
            world.after(world.rng.choice((0, 1, 40)) + backoff, attempt)

    attempt()


def after_steps(world, steps, action, *arguments):
    """So that it lands among a run's steps."""
    world.after(0, *((after_steps, world, steps - 1, action) if steps else (action,)), *arguments)
