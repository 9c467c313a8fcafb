"""What a Lambda sandbox sets up once."""

import json
import os
from dataclasses import replace
from functools import cache

from outlast.aws.clients import Clients
from outlast.aws.secrets import read_variables
from outlast.deployment import connect
from outlast.engine.core import Engine
from outlast.settings import Settings
from outlast_functions import telemetry


@cache
def clients() -> Clients:
    return Clients(os.environ.get("OUTLAST_EMULATOR_URL"))


@cache
def settings() -> Settings:
    telemetry.log_as_json()
    # Model providers read their keys from the environment, when the user's app is imported.
    os.environ.update(read_variables(clients(), json.loads(os.environ.get("OUTLAST_SECRETS", "{}"))))
    settings = Settings.from_environment()
    telemetry.name_service(settings.service)
    return settings


@cache
def engine() -> Engine:
    return replace(connect(settings(), clients()), observe=telemetry.observe)
