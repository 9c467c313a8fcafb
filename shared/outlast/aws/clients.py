"""boto3 clients for Outlast's own calls, made on first use."""

from functools import cached_property
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from mypy_boto3_kms import KMSClient
    from mypy_boto3_lambda import LambdaClient
    from mypy_boto3_s3 import S3Client
    from mypy_boto3_scheduler import EventBridgeSchedulerClient
    from mypy_boto3_secretsmanager import SecretsManagerClient
    from mypy_boto3_sqs import SQSClient

EMULATED_REGION = "us-east-1"


class Clients:
    """With `emulator_url` they go there with dummy credentials, and the user's own are left alone."""

    def __init__(self, emulator_url: str | None = None) -> None:
        self._emulator_url = emulator_url

    @cached_property
    def sqs(self) -> "SQSClient":
        client: SQSClient = self._client("sqs")
        return client

    @cached_property
    def scheduler(self) -> "EventBridgeSchedulerClient":
        client: EventBridgeSchedulerClient = self._client("scheduler")
        return client

    @cached_property
    def s3(self) -> "S3Client":
        client: S3Client = self._client("s3")
        return client

    @cached_property
    def kms(self) -> "KMSClient":
        client: KMSClient = self._client("kms")
        return client

    @cached_property
    def secrets(self) -> "SecretsManagerClient":
        client: SecretsManagerClient = self._client("secretsmanager")
        return client

    @cached_property
    def functions(self) -> "LambdaClient":
        client: LambdaClient = self._client("lambda", read_timeout=240)
        return client

    def _client(self, service: str, read_timeout: float = 25) -> Any:
        from botocore.config import Config  # a list of runs needs no AWS client, so it pays for none
        from botocore.session import Session

        config = Config(connect_timeout=5, read_timeout=read_timeout, retries={"mode": "standard"})
        if not self._emulator_url:
            return Session().create_client(service, config=config)
        without_profile = Session(session_vars={"profile": (None, None, None, None)})
        return without_profile.create_client(
            service,
            region_name=EMULATED_REGION,
            endpoint_url=self._emulator_url,
            aws_access_key_id="outlast",
            aws_secret_access_key="outlast",
            config=config.merge(Config(proxies={}, use_fips_endpoint=False, use_dualstack_endpoint=False)),
        )
