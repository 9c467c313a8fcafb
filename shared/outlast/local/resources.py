"""The queues and the payload store of a data folder, as the settings that name them."""

import secrets
from pathlib import Path
from typing import Any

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
    endpoint, name_file = Clients(url), data / "bucket"
    try:
        if not name_file.exists():
            name_file.write_text(_create_bucket(endpoint))
        name = name_file.read_text().strip()
        if name not in [bucket["Name"] for bucket in endpoint.s3.list_buckets()["Buckets"]]:
            raise LocalError(
                f"{data} keeps its payloads in the bucket {name}, which {url} does not have. Choose another --data,"
                f" or delete {name_file} to carry on without them."
            )
        return {**create_resources(endpoint, name, moto), "OUTLAST_PAYLOAD_BUCKET": name}
    except (BotoCoreError, ClientError, ResponseParserError, KeyError, ValueError) as error:
        raise LocalError(f"Cannot use SQS, S3 and KMS at {url}. Is LocalStack running there? {error}") from None


def _create_bucket(clients: Clients) -> str:
    name, key = _new_name(), clients.kms.create_key()["KeyMetadata"]["Arn"]
    clients.s3.create_bucket(Bucket=name)
    rule: Any = {"ApplyServerSideEncryptionByDefault": {"SSEAlgorithm": "aws:kms", "KMSMasterKeyID": key}}
    clients.s3.put_bucket_encryption(Bucket=name, ServerSideEncryptionConfiguration={"Rules": [rule]})
    return name


def _new_name() -> str:
    return f"outlast-{secrets.token_hex(4)}"
