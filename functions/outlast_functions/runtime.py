"""What a Lambda sandbox sets up once."""

from functools import cache

from aws_lambda_powertools import Logger
from aws_lambda_powertools.logging.utils import copy_config_to_registered_loggers

from outlast.deployment import connect
from outlast.engine.core import Engine
from outlast.logs import logger
from outlast.settings import Settings


@cache
def settings() -> Settings:
    log_as_json()
    return Settings.from_environment()


@cache
def engine() -> Engine:
    return connect(settings())


def log_as_json() -> None:
    copy_config_to_registered_loggers(Logger(service="outlast-functions"), include={logger.name})
