"""The queues and the payload store of a data folder, as the settings that name them."""

import secrets
from pathlib import Path

from botocore.exceptions import BotoCoreError, ClientError
from botocore.parsers import ResponseParserError

from outlast.aws.clients import Clients
from outlast.local.emulator import create_resources
from outlast.local.errors import LocalError


def built_in(moto: Clients, data: Path) -> dict[str, str]:
    if (data / "bucket").exists():
        raise LocalError(f"{data} keeps its payloads in a bucket. Give its --endpoint-url, or choose another --data.")
    folder = str((data / "payloads").resolve())
    return {**create_resources(moto, _new_name()), "OUTLAST_PAYLOAD_FOLDER": folder, "OUTLAST_PAYLOAD_BUCKET": ""}


def at_endpoint(url: str, moto: Clients, data: Path) -> dict[str, str]:
    if (data / "payloads").exists():
        raise LocalError(f"{data} keeps its payloads in a folder. Drop --endpoint-url, or choose another --data.")
    endpoint, kept = _Endpoint(url), data / "bucket"
    try:
        if not kept.exists():
            kept.write_text(endpoint.create_bucket())
        name = kept.read_text().strip()
        if name not in [bucket["Name"] for bucket in endpoint.s3.list_buckets()["Buckets"]]:
            raise LocalError(
                f"{data} keeps its payloads in the bucket {name}, which {url} does not have. Choose another --data,"
                f" or delete {kept} to carry on without them."
            )
        return {**create_resources(endpoint, name, moto), "OUTLAST_PAYLOAD_BUCKET": name}
    except (BotoCoreError, ClientError, ResponseParserError, KeyError, ValueError) as error:
        raise LocalError(f"Cannot use SQS, S3 and KMS at {url}. Is LocalStack running there? {error}") from None


class _Endpoint(Clients):
    def create_bucket(self) -> str:
        name, key = _new_name(), self.kms.create_key()["KeyMetadata"]["Arn"]
        self.s3.create_bucket(Bucket=name)
        self.s3.put_bucket_encryption(
            Bucket=name,
            ServerSideEncryptionConfiguration={
                "Rules": [{"ApplyServerSideEncryptionByDefault": {"SSEAlgorithm": "aws:kms", "KMSMasterKeyID": key}}]
            },
        )
        return name


def _new_name() -> str:
    return f"outlast-{secrets.token_hex(4)}"
